#include "move/storages.h"

#include "engines/queue.h"
#include "pool/devices.h"
#include "storage/interprocess.h"
#include "storage/lazy_copy.h"
#include "storage/shared_bytes.h"

namespace unimem {

c10::Storage retag_storage(c10::Storage storage, c10::Device device) {
  if (!device.is_cpu()) return share_storage(storage, resolve_device(device.index()));
  queue::fence();
  return share_with_host(storage);
}

c10::Storage storage_to_read(c10::Storage storage) {
  queue::fence();
  const c10::Storage lazy = lazy_copy_if_lazy(storage, c10::kCPU);
  if (!lazy) return share_storage(storage, c10::kCPU);
  // Not lazy itself, since torch's writers ask for a pointer that they could write through.
  const auto drop = [](void* holder) { delete static_cast<c10::Storage*>(holder); };
  return {c10::Storage::use_byte_size_t(), lazy.nbytes(),
          c10::DataPtr(const_cast<void*>(lazy.data()), new c10::Storage(lazy), drop, c10::kCPU)};
}

void move_storage_to_shared_memory(c10::Storage storage, c10::Storage host) {
  queue::fence();
  move_to_shared_memory(storage, host);
}

}  // namespace unimem
