// A loan's second half: what the kernel changed goes to the owners, and what it made to the device.
#include <ATen/SparseTensorImpl.h>

#include "engines/engine.h"
#include "engines/queue.h"
#include "tensor/loan.h"
#include "tensor/parts.h"

namespace unimem {

void Loan::finish(Outcome outcome) {
  if (engine_) {
    if (term_ == Term::Open) {
      {
        const queue::Launch users_kernels(*engine_);
      }
      queue::synchronize();
    } else {
      after_launch(access_, locations_);
    }
  }
  if (extras_) [[unlikely]] {
    for (const auto& stage : std::exchange(extras_->stages, {})) stage->write_back();
  }
  if (is_open_ended()) {
    is_finished_ = true;
    if (extras_) extras_->readers.end(), extras_->written_blocks.clear();
    return access_.end();
  }
  for (LentStorage& lent : storages_) {
    if (lent.alias().data() != lent.data) [[unlikely]]
      settle_growth(lent);
  }
  restore_unwritten(outcome);
  is_finished_ = true;
  for (const LentTensor& lent : tensors_) {
    const c10::TensorImpl& alias = *lent.alias().unsafeGetTensorImpl();
    if (lent.role != Role::Reads ||
        (is_dense(lent.alias()) && lent.owner->numel() != alias.numel())) {
      settle_tensor(lent, outcome);
    }
  }
}

// A kernel that threw, or shrank its `out`, has left bytes unwritten that it was to overwrite.
void Loan::restore_unwritten(Outcome outcome) {
  if (!access_.has_skipped_copies()) [[likely]]
    return;
  for (const LentTensor& lent : tensors_) {
    if (lent.role != Role::Fills) continue;
    const size_t written = outcome == Outcome::Threw ? 0 : payload_bytes(lent.alias());
    access_.restore_unwritten(*storages_[lent.storage].owner, written);
  }
}

// The owner takes over the alias's new bytes, and the alias borrows them.
void Loan::settle_growth(LentStorage& lent) {
  const c10::Storage &owner = lent.owning(), &alias = lent.alias();
  if (!engine_ && alias.data() == owner.data()) return;  // It followed its owner to a copy.
  const size_t nbytes = alias.nbytes();
  c10::DataPtr grown = alias.set_data_ptr({const_cast<void*>(alias.data()), device_});
  if (engine_) {
    grown = take_back_bytes(*engine_, std::move(grown), nbytes, owner.device());
  } else {
    grown.unsafe_set_device(owner.device());
  }
  const bool may_have_moved = engine_ || term_ == Term::OtherKernel;
  replace_bytes(owner, std::move(grown), nbytes, may_have_moved ? owner.data() : lent.data);
  if (!engine_) return alias.set_data_ptr_noswap({const_cast<void*>(owner.data()), c10::kCPU});
  note_owner(owner);
  locations_[&lent - storages_.begin()].block = BlockRef::reclaim_copy(block_of(*lent.owner));
}

void Loan::settle_tensor(const LentTensor& lent, Outcome outcome) {
  const at::Tensor& alias = lent.alias();
  // torch sets a new shape before it finds the bytes for it. An owner whose alias could not grow
  // keeps its old shape, and stays safe to use.
  if (!alias.defined() || (outcome == Outcome::Threw && is_half_resized(alias))) return;
  c10::TensorImpl &before = *lent.owner, &after = *alias.unsafeGetTensorImpl();
  if (is_dense(alias)) [[likely]] {
    const LentStorage& storage = storages_[lent.storage];
    if (storage.alias_key() == storage_of(alias).unsafeGetStorageImpl() &&
        storage.owner == before.unsafe_storage().unsafeGetStorageImpl()) {
      if (same_view(before, after, storage.offset)) return;
      if (storage.offset == 0 && same_elements(before, after)) {  // It was resized, as an `out` is.
        return before.set_sizes_and_strides(after.sizes(), after.strides(), after.storage_offset());
      }
    }
  }
  const at::Tensor owner = lent.owning();
  if (owner.is_nested() || still_shows_parts(alias, owner)) return;
  for_each_part(owner,
                [&](const at::Tensor& part) { extras().storages.push_back(part.storage()); });
  const at::Tensor changed = take_back_alias(alias, owner.device());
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
    const LentStorage* lent = storages_.of_alias(storage_of(part).unsafeGetStorageImpl());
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
