// A loan's second half: what the kernel changed goes to the owners, and what it made to the device.
#include <ATen/SparseTensorImpl.h>

#include "engines/engine.h"
#include "engines/native_results.h"
#include "engines/queue.h"
#include "storage/copy_on_write.h"
#include "storage/shared_bytes.h"
#include "storage/visibility.h"
#include "tensor/loan.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

// The owner takes over the alias's new bytes, and the alias borrows them.
void settle_growth_on_cpu(const c10::Storage& owner, const c10::Storage& alias,
                          const void* before) {
  c10::DataPtr grown = alias.set_data_ptr({nullptr, c10::kCPU});
  grown.unsafe_set_device(owner.device());
  replace_bytes(owner, std::move(grown), alias.nbytes(), /*expected=*/before);
  alias.set_data_ptr_noswap({const_cast<void*>(owner.data()), c10::kCPU});
}

// A kernel may assign another tensor to its `out`, or give that another storage.
bool is_as_lent(const PlainOperand& operand) {
  return operand.alias->unsafeGetTensorImpl() == operand.lent.tensor &&
         operand.lent.tensor->unsafe_storage().unsafeGetStorageImpl() == operand.lent.storage;
}

bool was_changed(const PlainOperand& operand) {
  if (!is_as_lent(operand)) return true;
  const c10::TensorImpl &owner = *operand.owned.tensor, &alias = *operand.lent.tensor;
  return operand.lent.storage->data() != operand.bytes.handle ||
         (operand.written ? !same_view(owner, alias, operand.bytes.offset)
                          : owner.numel() != alias.numel());
}

}  // namespace

void Loan::finish(Outcome outcome) {
  for (PlainOperand& operand : plain_) {
    if (was_changed(operand) && !(outcome == Outcome::Returned && settle_resized(operand)))
        [[unlikely]] {
      enter_plain_operands();
      break;
    }
  }
  if (engine_) [[unlikely]]
    keep_host_away();
  if (tables_) [[unlikely]]
    settle(outcome);
}

[[gnu::noinline]] void Loan::settle(Outcome outcome) {
  for (LentStorage& lent : tables().storages) {
    if (lent.stage) lent.stage->write_back();
  }
  if (term_ == Term::Open) return;
  for (LentStorage& lent : tables().storages) settle_storage(lent);
  for (const LentTensor& lent : tables().tensors) {
    // torch sets a new shape before it finds the bytes for it. An owner whose alias could not grow
    // keeps its old shape, and stays safe to use.
    if (outcome == Outcome::Returned || !is_half_resized(lent.alias)) settle_tensor(lent);
  }
}

// See Note [Wait when the host touches].
[[gnu::noinline]] void Loan::keep_host_away() {
  bool safe = term_ != Term::Open;
  if (!safe) const queue::Launch users_kernels(*engine_);
  const auto guard = [&](const c10::Storage& owner, bool written) {
    if (!safe) return;
    if (is_cow(owner)) queue::keep_cow(owner);
    safe = guard_from_host(owner, written || term_ == Term::OtherKernel);
  };
  for (const PlainOperand& operand : plain_) guard(storage_of(*operand.owner), operand.written);
  if (tables_) {
    for (const LentStorage& lent : tables_->storages) {
      if (!lent.stage) guard(lent.owner, lent.written);
    }
  }
  if (!safe) queue::fence();
}

// Spares an `out` that was empty the tables. False, with nothing done, for any other change.
[[gnu::noinline]] bool Loan::settle_resized(PlainOperand& operand) {
  if (engine_ || !joined_.empty() || !operand.written || operand.bytes.handle ||
      !is_as_lent(operand)) {
    return false;
  }
  c10::TensorImpl &owner = *operand.owned.tensor, &alias = *operand.lent.tensor;
  if (!same_elements(owner, alias)) return false;
  if (operand.lent.storage->data()) {
    settle_growth_on_cpu(owner.unsafe_storage(), alias.unsafe_storage(), /*before=*/nullptr);
    operand.bytes.handle = const_cast<void*>(operand.lent.storage->data());
  }
  owner.set_sizes_and_strides(alias.sizes(), alias.strides(), alias.storage_offset());
  return true;
}

void Loan::settle_storage(LentStorage& lent) {
  if (lent.alias.data() == lent.data) return;
  if (!engine_) return settle_growth_on_cpu(lent.owner, lent.alias, lent.data);
  const size_t nbytes = lent.alias.nbytes();
  c10::DataPtr grown = lent.alias.set_data_ptr({nullptr, device_});
  lent.alias.set_data_ptr_noswap({grown.get(), device_});
  replace_bytes(lent.owner,
                take_back_bytes(*engine_, std::move(grown), nbytes, lent.owner.device()), nbytes,
                /*expected=*/lent.owner.data());
}

void Loan::settle_tensor(const LentTensor& lent) {
  const at::Tensor &owner = lent.owner, &alias = lent.alias;
  if (!is_dense(owner)) {
    if (!lent.written || owner.is_nested() || still_shows_parts(alias, owner)) return;
  } else if (!lent.written && owner.numel() == alias.numel()) {
    return;
  } else if (const LentStorage& storage = tables().storages[lent.storage];
             storage.alias_key() == alias.storage().unsafeGetStorageImpl() &&
             storage.owner_key() == owner.storage().unsafeGetStorageImpl()) {
    c10::TensorImpl &before = *owner.unsafeGetTensorImpl(), &after = *alias.unsafeGetTensorImpl();
    if (same_view(before, after, storage.offset)) return;
    if (storage.offset == 0 && same_elements(before, after)) {  // It was resized, as an `out` is.
      return before.set_sizes_and_strides(after.sizes(), after.strides(), after.storage_offset());
    }
  }
  const at::Tensor changed = take_back_alias(alias, owner.device());
  if (is_dense(owner)) restore_keys(changed, owner);
  become(owner, changed);
}

bool Loan::still_shows_parts(const at::Tensor& alias, const at::Tensor& owner) {
  if (!is_coo_or_compressed(owner) || alias.sizes() != owner.sizes() ||
      (owner.is_sparse() && impl_as<at::SparseTensorImpl>(alias).coalesced() !=
                                impl_as<at::SparseTensorImpl>(owner).coalesced())) {
    return false;
  }
  c10::SmallVector<const c10::TensorImpl*, 3> owned;
  for_each_part(owner,
                [&](const at::Tensor& part) { owned.push_back(part.unsafeGetTensorImpl()); });
  bool same = true;
  auto next = owned.begin();
  for_each_part(alias, [&](const at::Tensor& part) {
    const c10::TensorImpl& before = **next++;
    const LentStorage* lent = tables().storages.of_alias(storage_of(part).unsafeGetStorageImpl());
    same = same && lent && lent->owner_key() == before.unsafe_storage().unsafeGetStorageImpl() &&
           same_view(before, *part.unsafeGetTensorImpl(), lent->offset);
  });
  return same;
}

void Loan::adopt(const at::Tensor& fresh, c10::Device device) {
  if (!is_dense(fresh)) [[unlikely]] {
    for_each_part(fresh, [&](const at::Tensor& part) { adopt(part, device); });
  } else if (engine_) [[unlikely]] {
    c10::StorageImpl& storage = *storage_of(fresh).unsafeGetStorageImpl();
    storage.set_data_ptr_noswap(
        take_back_bytes(*engine_, std::move(storage.mutable_data_ptr()), storage.nbytes(), device));
  }
  retag_in_place_unsafe(fresh, device);
}

[[gnu::flatten]] at::Tensor Loan::take_back(at::Tensor result, c10::Device device) {
  if (!result.defined()) return result;
  const bool fresh = is_sole_holder(result) || is_sole_holder_of_parts(result);
  if (!fresh) [[unlikely]] {
    for (const PlainOperand& operand : plain_) {
      if (operand.alias->is_same(result)) return *operand.owner;
    }
    enter_plain_operands();
    if (const auto* lent = tables().tensors.of_alias(result.unsafeGetTensorImpl()))
      return lent->owner;
  }
  if (device.is_cpu() || !has_plain_bytes(result) || result.device() != device_) return result;
  if (!fresh) return take_back_alias(result, device);
  adopt(result, device);
  return result;
}

[[gnu::noinline]] at::Tensor Loan::take_back_alias(const at::Tensor& native, c10::Device device) {
  size_t offset = 0;
  at::Tensor result = alias_on(native, device, [&](const c10::Storage& bytes) {
    if (const LentStorage* lent = tables().storages.of_alias(bytes.unsafeGetStorageImpl())) {
      offset = lent->offset;
      return lent->owner.device() == device ? lent->owner : share_storage(lent->owner, device);
    }
    c10::Storage owner = engine_         ? take_back_bytes(*engine_, bytes, device)
                         : is_cow(bytes) ? cow_copy(bytes, device)
                                         : share_storage(bytes, device);
    // Recorded, so that results which view one buffer still do afterwards.
    return tables().storages.add({std::move(owner), bytes, bytes.data()}).owner;
  });
  shift_offset(result, -static_cast<int64_t>(offset));
  return result;
}

std::vector<at::Tensor> take_back_all(Loan& loan, const std::vector<at::Tensor>& results,
                                      c10::Device device) {
  std::vector<at::Tensor> taken;
  ska::flat_hash_map<const void*, at::Tensor> seen;
  for (const at::Tensor& result : results) {
    at::Tensor& ours = seen[result.unsafeGetTensorImpl()];
    if (!ours.defined()) ours = loan.take_back(result, device);
    taken.push_back(ours);
  }
  return taken;
}

}  // namespace unimem
