#include "storage/reallocation.h"

#include <c10/core/RefcountedDeleter.h>

#include <cstring>

#include "base/compat.h"
#include "base/locks.h"
#include "pool/allocators.h"
#include "storage/shared_bytes.h"

namespace unimem {

void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes, size_t nbytes,
                   const void* expected) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  std::unique_lock lock(mutex_for(Lock::Ownership));
  if (impl.data() == expected) {
    std::swap(impl._mutable_data_ptr_no_checks(), bytes);
    impl.set_nbytes(nbytes);
    compat::set_materializer(impl, nullptr);
  }
  lock.unlock();
  if (bytes.get_deleter() == &c10::refcounted_deleter) drop_share(std::move(bytes));
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr bytes = allocate_to_fill(*allocator_for(storage.device()), nbytes);
  if (const size_t kept = std::min(nbytes, storage.nbytes()); kept > 0 && storage.data()) {
    std::memcpy(bytes.get(), storage.data(), kept);
  }
  replace_bytes(storage, std::move(bytes), nbytes, storage.data());
}

}  // namespace unimem
