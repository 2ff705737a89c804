#include "storage/interprocess.h"

#include <ATen/MapAllocator.h>

#include <cstring>

#include "base/audit.h"
#include "pool/allocators.h"
#include "storage/reallocation.h"
#include "storage/shared_bytes.h"
#include "storage/stand_in.h"

namespace unimem {
namespace {

// The pointer that a storage's shared bytes first came with, without its ownership.
struct Original {
  explicit Original(const c10::Storage& storage) {
    if (!is_shared(storage)) return;
    with_shared_bytes(storage, [&](SharedBytes& bytes) {
      pointer = {const_cast<void*>(storage.data()), bytes.original.get(),
                 bytes.original.get_deleter(), c10::kCPU};
    });
  }
  ~Original() { pointer.release_context(); }

  c10::DataPtr pointer;
};

}  // namespace

bool in_shared_memory(const c10::Storage& storage) {
  return is_shared_memory(Original(storage).pointer);
}

bool can_be_sent(const c10::Storage& storage, bool by_name) {
  const Original original(storage);
  if (const auto* file = at::MapAllocator::fromDataPtr(original.pointer)) {
    return !by_name && file->fd() >= 0;
  }
  return by_name && make_stand_in(original.pointer);
}

c10::Storage share_with_host(const c10::Storage& source) {
  const Original original(source);
  auto stand_in = is_shared_memory(original.pointer) ? make_stand_in(original.pointer) : nullptr;
  if (!stand_in) return share_storage(source, c10::kCPU);
  stand_in->bytes = share_bytes(source, c10::kCPU);
  c10::DataPtr mapped(original.pointer.get(), stand_in.release()->as_context(),
                      original.pointer.get_deleter(), c10::kCPU);
  return {c10::Storage::use_byte_size_t(), source.nbytes(), std::move(mapped), host_allocator()};
}

void move_to_shared_memory(const c10::Storage& storage, const c10::Storage& host) {
  audit::note_copy("move to shared memory", storage.nbytes());
  std::memcpy(host.mutable_data(), storage.data(), storage.nbytes());
  replace_bytes(storage, share_bytes(host, storage.device()), storage.nbytes(), storage.data());
  storage.unsafeGetStorageImpl()->set_resizable(false);
}

}  // namespace unimem
