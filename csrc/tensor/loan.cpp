#include "tensor/loan.h"

#include "storage/lazy_copy.h"
#include "storage/reallocation.h"
#include "tensor/alias.h"
#include "tensor/extents.h"

namespace unimem {
namespace {

// The op's caller keeps the owner alive, so the alias need not.
c10::DataPtr borrow(const c10::Storage& owner) {
  return {const_cast<void*>(owner.data()), c10::kCPU};
}

}  // namespace

Loan::~Loan() {
  for (LentTensor& lent : tensors_) lent.alias.reset();
  for (LentStorage& lent : storages_) {
    if (lent.borrowed && lent.alias.use_count() > 1) {
      lent.alias.set_data_ptr_noswap(share_bytes(lent.owner, c10::kCPU));
    }
  }
}

at::Tensor Loan::lend(at::Tensor owner, bool written) {
  if (LentTensor* lent = tensors_.find(owner.unsafeGetTensorImpl())) {
    lent->written |= written;
    return lent->alias;
  }
  at::Tensor alias = alias_on(owner, c10::kCPU, [this](const auto& bytes) { return lend(bytes); });
  mirror_requires_grad(owner, alias);
  return tensors_.add({std::move(owner), std::move(alias), written}).alias;
}

c10::Storage Loan::lend(const c10::Storage& owner) {
  if (const LentStorage* lent = storages_.find(owner.unsafeGetStorageImpl())) return lent->alias;
  // If the kernel writes although its schema does not say so, a lazy alias copies by itself.
  c10::Storage alias = lazy_copy_if_lazy(owner, c10::kCPU);
  const bool borrowed =
      !alias && aliases_ == Aliases::Borrow && !is_shared(owner) && !owner.device().is_cpu();
  if (!alias) {
    alias = borrowed ? alias_storage(borrow(owner), owner.nbytes(), owner.resizable())
                     : share_storage(owner, c10::kCPU);
  }
  const void* data = alias.data();
  return storages_.add({owner, std::move(alias), data, borrowed}).alias;
}

void Loan::settle() {
  settle_storages();
  for (const LentTensor& lent : tensors_) settle_tensor(lent);
}

void Loan::settle_after_error() {
  settle_storages();
  for (const LentTensor& lent : tensors_) {
    if (!outgrows_its_storage(lent.alias)) settle_tensor(lent);
  }
}

at::Tensor Loan::adopt(at::Tensor result, c10::Device device) {
  if (!result.defined()) return result;
  if (const LentTensor* lent = tensors_.find(result.unsafeGetTensorImpl())) return lent->owner;
  if (!result.is_cpu() || device.is_cpu() || !has_plain_bytes(result)) return result;
  if (!is_sole_holder(result)) return rebuild_on(result, device);
  retag_in_place_unsafe(result, device);
  return result;
}

void Loan::settle_storages() {
  for (LentStorage& lent : storages_) {
    if (lent.alias.data() == lent.data) continue;
    c10::DataPtr moved = lent.alias.set_data_ptr({nullptr, c10::kCPU});
    moved.unsafe_set_device(lent.owner.device());
    replace_bytes(lent.owner, std::move(moved), lent.alias.nbytes(), /*expected=*/lent.data);
    lent.alias.set_data_ptr_noswap(borrow(lent.owner));
    lent.borrowed = true;
  }
}

void Loan::settle_tensor(const LentTensor& lent) {
  if (was_changed(lent)) become(lent.owner, rebuild_on(lent.alias, lent.owner.device()));
}

bool Loan::was_changed(const LentTensor& lent) {
  if (!is_dense(lent.owner)) return lent.written && !lent.owner.is_nested();
  const c10::TensorImpl& owner = *lent.owner.unsafeGetTensorImpl();
  const c10::TensorImpl& alias = *lent.alias.unsafeGetTensorImpl();
  if (!lent.written && owner.numel() == alias.numel()) return false;
  const LentStorage* storage = storages_.find(alias.storage().unsafeGetStorageImpl());
  return !storage || storage->owner_key() != owner.storage().unsafeGetStorageImpl() ||
         !same_view(lent.owner, lent.alias);
}

at::Tensor Loan::rebuild_on(const at::Tensor& native, c10::Device device) {
  return alias_on(native, device, [&](const c10::Storage& bytes) {
    if (const LentStorage* lent = storages_.find(bytes.unsafeGetStorageImpl())) {
      return lent->owner.device() == device ? lent->owner : share_storage(lent->owner, device);
    }
    // Recorded, so that results which view one buffer still do afterwards.
    c10::Storage owner = is_lazy(bytes) ? lazy_copy(bytes, device) : share_storage(bytes, device);
    return storages_.add({std::move(owner), bytes, bytes.data(), /*borrowed=*/false}).owner;
  });
}

}  // namespace unimem
