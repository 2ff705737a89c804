#include "storage/visibility.h"

#include <ATen/MapAllocator.h>

#include "base/audit.h"
#include "base/pending.h"
#include "base/torch_internals.h"
#include "storage/shared_bytes.h"
#include "storage/shared_memory.h"

namespace unimem {
namespace {

c10::DeleterFnPtr slice_deleter = nullptr;

// The file that a storage, or the one that it is a slice of, maps for this process alone.
const at::MapAllocator* private_file(const c10::DataPtr& bytes) {
  if (bytes.get_deleter() == slice_deleter) {
    return private_file(static_cast<c10::StorageImpl*>(bytes.get_context())->data_ptr());
  }
  return is_shared_memory(bytes) ? nullptr : at::MapAllocator::fromDataPtr(bytes);
}

// Calls `ask` with the pointer that shared bytes first came with.
template <typename Ask>
auto of_original(const SharedBytes& bytes, const Ask& ask) {
  c10::DataPtr original(nullptr, bytes.original.get(), bytes.original.get_deleter(), c10::kCPU);
  const auto answer = ask(original);
  original.release_context();
  return answer;
}

// Whether something other than torch's storages owns the bytes, and so can still reach them.
bool is_foreign(const c10::Storage& storage, const SharedBytes& bytes) {
  if (bytes.exported_from_device) return true;
  if (storage.resizable() || bytes.original.get() == storage.data()) return false;
  return !of_original(bytes, private_file);
}

bool wait_at_next_write(c10::StorageImpl* storage) {
  // Tensor.numpy() clears the flag.
  if (!internals::kHasMaterializers || !storage->resizable()) return false;
  if (internals::lacks_materializer(*storage)) {
    internals::set_materializer(*storage, [](c10::StorageImpl*) {
      const audit::Span span("write on the host");
      pending::wait();
    });
  }
  return true;
}

}  // namespace

bool is_held_alone(const c10::Storage& storage) {
  bool alone = storage.resizable();
  with_owners(storage, [&](const Owners& owners) {
    alone = owners.count == 1 && !is_foreign(storage, owners.bytes);
  });
  return alone;
}

bool guard_from_host(const c10::Storage& storage, bool written) {
  if (!is_shared(storage)) return storage.resizable();
  if (is_surely_private(storage)) return true;
  bool guarded = false;
  with_owners(storage, [&](const Owners& owners) {
    const bool unseen = !owners.all_known || is_foreign(storage, owners.bytes);
    bool may_read = unseen, may_write = unseen;
    for (const auto& [host, promise] : owners.on_host) {
      const bool waits = !owners.bytes.exported && wait_at_next_write(host);
      may_read |= promise == Promise::None;
      may_write |= promise == Promise::None && !waits;
    }
    guarded = written ? !may_read || owners.promise != Promise::None
                      : !may_write || owners.promise == Promise::NoReadsOrWrites;
  });
  return guarded;
}

bool is_owned_outside_torch(const c10::Storage& storage, const SharedBytes& bytes) {
  return is_foreign(storage, bytes) && !of_original(bytes, is_shared_memory);
}

bool is_slice_of_a_file(const c10::DataPtr& bytes) {
  return bytes.get_deleter() == slice_deleter && private_file(bytes);
}

std::string mapped_file_of(const c10::Storage& storage) {
  const at::MapAllocator* file = private_file(storage.data_ptr());
  if (!file) {
    with_shared_bytes(storage,
                      [&](SharedBytes& bytes) { file = of_original(bytes, private_file); });
  }
  return file ? file->filename() : "";
}

void learn_storage_slices(const c10::Storage& example) {
  slice_deleter = example.data_ptr().get_deleter();
}

}  // namespace unimem
