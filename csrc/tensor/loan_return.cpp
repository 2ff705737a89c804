// A loan's second half: what the kernel made goes to the device.
#include <ATen/SparseTensorImpl.h>

#include "engines/engine.h"
#include "tensor/loan.h"
#include "tensor/parts.h"

namespace unimem {

void Loan::adopt(const at::Tensor& fresh, c10::Device device) {
  if (!is_dense(fresh)) [[unlikely]] {
    for_each_part(fresh, [&](const at::Tensor& part) { adopt(part, device); });
  } else if (engine_) [[unlikely]] {
    c10::StorageImpl& storage = *storage_of(fresh).unsafeGetStorageImpl();
    storage.set_data_ptr_noswap(
        take_back_bytes(*engine_, std::move(storage.mutable_data_ptr()), storage.nbytes(), device));
    note_owner(storage_of(fresh));
  }
  retag_in_place_unsafe(fresh, device);
}

at::Tensor Loan::take_back(at::Tensor result, c10::Device device) {
  if (!result.defined()) return result;
  if (const auto* lent = tensors_.of_alias(result.unsafeGetTensorImpl())) return lent->owning();
  if (device.is_cpu() || !has_plain_bytes(result) || result.device() != device_) return result;
  if (is_graphed_ || (!is_sole_holder(result) && !is_sole_holder_of_parts(result))) [[unlikely]]
    return take_back_alias(result, device);
  adopt(result, device);
  return result;
}

at::Tensor Loan::take_back_alias(const at::Tensor& native, c10::Device device) {
  size_t offset = 0;
  at::Tensor result = alias_on(native, device, [&](const c10::Storage& bytes) {
    if (const LentStorage* lent = storages_.of_alias(bytes.unsafeGetStorageImpl())) {
      offset = lent->offset;
      return lent->owner->device() == device ? lent->owning()
                                             : alias_storage(lent->owning(), device);
    }
    c10::Storage owner = engine_ ? take_back_bytes(*engine_, bytes, device, is_graphed_)
                                 : alias_storage(bytes, device);
    // Recorded, so that results which view one buffer still do afterwards.
    storages_.add({owner.unsafeGetStorageImpl(), nullptr, bytes, bytes.data()});
    extras().storages.push_back(owner);
    return owner;
  });
  shift_offset(result, -static_cast<int64_t>(offset));
  return result;
}

}  // namespace unimem
