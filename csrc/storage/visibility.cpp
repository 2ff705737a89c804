#include "storage/visibility.h"

#include <ATen/MapAllocator.h>

#include "base/compat.h"
#include "base/pending.h"
#include "storage/shared_bytes.h"
#include "storage/stand_in.h"

namespace unimem {
namespace {

c10::DeleterFnPtr slice_deleter = nullptr;

bool is_private_file(const c10::DataPtr& bytes) {
  if (bytes.get_deleter() == slice_deleter) {
    return is_private_file(static_cast<c10::StorageImpl*>(bytes.get_context())->data_ptr());
  }
  return at::MapAllocator::fromDataPtr(bytes) && !is_shared_memory(bytes);
}

// Whether something other than torch's storages owns the bytes, and so can still reach them.
bool is_foreign(const c10::Storage& storage, const SharedBytes& bytes) {
  if (bytes.exported_from_device) return true;
  void* context = bytes.original.get();
  if (storage.resizable() || context == storage.data()) return false;
  c10::DataPtr original(nullptr, context, bytes.original.get_deleter(), c10::kCPU);
  const bool foreign = !is_private_file(original);
  original.release_context();
  return foreign;
}

bool wait_at_next_write(c10::StorageImpl* storage) {
  // Tensor.numpy() clears the flag.
  if (!compat::kHasMaterializers || !storage->resizable()) return false;
  if (compat::lacks_materializer(*storage)) {
    compat::set_materializer(*storage, [](c10::StorageImpl*) { pending::wait(); });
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

void learn_storage_slices(const c10::Storage& example) {
  slice_deleter = example.data_ptr().get_deleter();
}

}  // namespace unimem
