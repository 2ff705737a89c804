#include "tensor/call_loan.h"

#include <ATen/SparseTensorImpl.h>

#include "engines/engine.h"
#include "storage/write_hook.h"
#include "tensor/parts.h"

namespace unimem {

CallLoan::CallLoan(Engine* engine, Kernel kernel)
    : Loan(engine, kernel, &SpareAliases::of_this_thread()), first_spare_(spares_->taken()) {}

CallLoan::~CallLoan() {
  if (!is_finished_ && !uses_.overwritten.empty()) give_old_bytes_back(uses_);
  for (LentTensor& lent : tensors_) {
    if (!lent.made.defined()) continue;
    if (is_coo_or_compressed(lent.made)) spares_->give_back_shell(std::move(lent.made));
    lent.made.reset();
  }
  for (LentStorage& lent : std::span(storages_.begin(), uses_.list.size())) {
    if (lent.made) own_if_kept(lent, lent.made);
    if (!lent.spare) continue;
    if (kernel_ == Kernel::Other) {
      internals::set_materializer(*lent.spare->storage.unsafeGetStorageImpl(), nullptr);
    }
    if (SpareAliases::recycle(*lent.spare)) continue;
    lent.spare->tensor.reset();
    own_if_kept(lent, std::exchange(lent.spare->storage, {}));
  }
  spares_->give_back_all_but(first_spare_);
}

void CallLoan::own_if_kept(const LentStorage& lent, const c10::Storage& alias) {
  c10::StorageImpl& impl = *alias.unsafeGetStorageImpl();
  if (!impl.data_ptr().get_context()) {
    if (alias.use_count() == 1 && alias.getWeakStorageImpl().weak_use_count() <= 2) return;
    internals::set_materializer(impl, nullptr);
    if (const BlockRef block = engine_ ? locations_[&lent - storages_.begin()].block : BlockRef()) {
      return keep_alive(alias, block);
    }
    if (kernel_ == Kernel::Other && !engine_) {
      try {
        separate(*lent.owner);  // Its kernel expects to see later writes. The alias follows.
      } catch (const c10::OutOfMemoryError&) {
        // It then keeps the values that it has.
      }
    }
    return make_holder(alias, lent.owning(), Tie::AsItIs);
  }
  // The kernel may have shared the borrowed bytes, which gave them a Buffer that owns nothing.
  if (engine_ || !may_have_holder(impl) || impl.data() != lent.owner->data()) return;
  auto bytes = std::make_unique<c10::Storage>(alias_storage(lent.owning(), c10::kCPU, Tie::AsItIs));
  const Ownership lock;
  if (Holder* holder = holder_of(lock, impl); holder && !holder->buffer->original) {
    holder->buffer->origin = Origin::Foreign;
    holder->buffer->original = {bytes.release(),
                                [](void* kept) { delete static_cast<c10::Storage*>(kept); }};
  }
}

void CallLoan::open(bool leaves_bytes_alone) {
  if (engine_) return open_for_engine();
  leaves_bytes_alone ? begin_uses(uses_) : for_host(uses_);
  point_aliases_at_the_host();
  for (LentStorage& lent : storages_) {
    c10::StorageImpl& alias = *lent.alias().unsafeGetStorageImpl();
    if (is_on_gpu(*lent.owner)) [[unlikely]]  // The host could not copy them to larger ones.
      alias.set_allocator(refusing_allocator());
    if (kernel_ == Kernel::Other && may_have_holder(*lent.owner)) watch_alias(alias);
  }
}

void CallLoan::finish(Outcome outcome) {
  if (engine_) hand_to_queue(*engine_, uses_, locations_);
  write_stages_back();
  const bool has_overwritten = !uses_.overwritten.empty();
  for (LentStorage& lent : storages_) {
    if (lent.alias().data() != lent.data) [[unlikely]] {
      settle_growth(lent);
    } else if (has_overwritten && outcome == Outcome::Threw) [[unlikely]] {
      give_old_bytes_back(uses_, lent.owner);
    }
  }
  is_finished_ = true;
  if (has_overwritten) [[unlikely]]
    settle_overwrites(outcome);
  for (const LentTensor& lent : tensors_) {
    const c10::TensorImpl& alias = *lent.alias().unsafeGetTensorImpl();
    if (lent.role != Role::Reads ||
        (is_dense(lent.alias()) && lent.owner->numel() != alias.numel())) {
      settle_tensor(lent, outcome);
    }
  }
}

// A kernel that shrank its `out`, or grew it and threw, has left bytes unwritten.
void CallLoan::settle_overwrites(Outcome outcome) {
  for (const LentTensor& lent : tensors_) {
    if (lent.role != Role::Fills) continue;
    const size_t written = outcome == Outcome::Threw ? 0 : payload_bytes(lent.alias());
    restore_unwritten(uses_, *storages_[lent.storage].owner, written);
  }
}

// The owner takes over the alias's new bytes, and the alias borrows them.
void CallLoan::settle_growth(LentStorage& lent) {
  const c10::Storage &owner = lent.owning(), &alias = lent.alias();
  if (!engine_ && alias.data() == owner.data()) return;  // It followed its owner to a copy.
  const size_t nbytes = alias.nbytes();
  c10::DataPtr grown = alias.set_data_ptr({const_cast<void*>(alias.data()), device_});
  if (engine_) {
    grown = take_back_bytes(*engine_, std::move(grown), nbytes, owner.device());
  } else {
    grown.unsafe_set_device(owner.device());
  }
  const bool may_have_moved = engine_ || kernel_ != Kernel::Torchs;
  replace_bytes(owner, std::move(grown), nbytes, may_have_moved ? owner.data() : lent.data);
  if (!engine_) return alias.set_data_ptr_noswap({const_cast<void*>(owner.data()), c10::kCPU});
  note_owner(owner);
  locations_[&lent - storages_.begin()].block = BlockRef::reclaim_copy(block_of(*lent.owner));
}

void CallLoan::settle_tensor(const LentTensor& lent, Outcome outcome) {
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

bool CallLoan::still_shows_parts(const at::Tensor& alias, const at::Tensor& owner) {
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

}  // namespace unimem
