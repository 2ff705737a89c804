#include "memory/reallocation.h"

#include <cstring>

#include "compat.h"
#include "memory/allocators.h"
#include "memory/shared_bytes.h"

namespace unimem {

void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const bool shared = is_shared(storage);
  c10::DataPtr old = std::move(impl._mutable_data_ptr_no_checks());
  impl.set_data_ptr_noswap(std::move(bytes));
  compat::forget_lazy_copy(impl);
  if (shared) drop_share(std::move(old));
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr bytes = allocator_for(storage.device())->allocate(nbytes);
  if (const size_t kept = std::min(nbytes, storage.nbytes()); kept > 0 && storage.data()) {
    std::memcpy(bytes.get(), storage.data(), kept);
  }
  replace_bytes(storage, std::move(bytes));
  storage.set_nbytes(nbytes);
}

}  // namespace unimem
