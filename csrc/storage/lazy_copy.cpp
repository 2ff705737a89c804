#include "storage/lazy_copy.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>

#include <cstring>

#include "base/locks.h"
#include "pool/allocators.h"
#include "storage/lazy_records.h"
#include "storage/shared_bytes.h"

namespace unimem {
namespace {

c10::Storage holder_on(const c10::Storage& source, c10::Device device) {
  c10::StorageImpl& storage = *source.unsafeGetStorageImpl();
  // A storage from before the import has the stock allocator, whose copy no audit would see.
  if (storage.allocator() == c10::GetDefaultCPUAllocator()) storage.set_allocator(host_allocator());
  if (!source.device().is_cpu() || !device.is_cpu()) add_lazy_record_unsafe(source);
  c10::Storage copy = new_lazy_holder_unsafe(source);
  TORCH_CHECK(copy, "A tensor was shared by one thread while another moved it copy-on-write. ",
              "Finish one move before starting the other.");
  copy.unsafeGetStorageImpl()->set_resizable(true);
  if (device == source.device()) return copy;  // Its allocator may be the pinned one.
  copy.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
  copy.unsafeGetStorageImpl()->set_allocator(allocator_for(device));
  return copy;
}

}  // namespace

// torch.load allocates as usual, but leaves its storages without an allocator.
bool is_as_loaded(const c10::Storage& storage) {
  const c10::DataPtr& bytes = storage.data_ptr();
  return !storage.allocator() && bytes.get_context() == bytes.get() &&
         bytes.get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
}

bool can_copy_lazily(const c10::Storage& storage) {
  if (is_as_loaded(storage)) {
    storage.unsafeGetStorageImpl()->set_allocator(host_allocator());
    storage.unsafeGetStorageImpl()->set_resizable(true);
  }
  if (!storage.resizable()) {  // Foreign memory never is, and Tensor.numpy() clears the flag too.
    const std::lock_guard lock(mutex_for(Lock::Ownership));
    return is_lazy(storage) ? is_lazy_in_a_file(storage) : adopt_file_slice_unsafe(storage);
  }
  if (!make_exclusive(storage)) return false;
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  return is_lazy(storage) || c10::impl::cow::has_simple_data_ptr(*storage.unsafeGetStorageImpl());
}

c10::Storage lazy_copy(const c10::Storage& source, c10::Device device) {
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  return holder_on(source, device);
}

c10::Storage lazy_copy_if_lazy(const c10::Storage& source, c10::Device device) {
  if (!is_lazy(source)) return {};
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  return is_lazy(source) ? holder_on(source, device) : c10::Storage();
}

c10::Storage eager_copy(const c10::Storage& source, c10::Device device) {
  c10::Allocator* allocator = allocator_for(device);
  c10::Storage copy(c10::Storage::use_byte_size_t(), source.nbytes(),
                    allocate_to_fill(*allocator, source.nbytes()), allocator, /*resizable=*/true);
  if (source.nbytes() > 0) std::memcpy(copy.mutable_data(), source.data(), source.nbytes());
  return copy;
}

}  // namespace unimem
