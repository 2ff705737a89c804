#include "tensor/repeated_loan.h"

#include <c10/util/ScopeExit.h>

#include "tensor/parts.h"

namespace unimem {
namespace {

Loan::Role role_of(RepeatedLoan::Input input) {
  return input.is_written ? Loan::Role::Writes : Loan::Role::Reads;
}

}  // namespace

bool RepeatedLoan::Slot::had(const at::Tensor* given) const {
  return given && given->unsafeGetTensorImpl() == tensor && given->key_set() == keys &&
         storage_of(*given).unsafeGetStorageImpl() == internals::target_of(*storage);
}

RepeatedLoan::RepeatedLoan(Engine* engine, const std::vector<Input>& inputs, bool wants_a_graph)
    : OpenLoan(engine, Work::Queued) {
  wants_a_graph_ = wants_a_graph;
  for (const Input& input : inputs) slots_.push_back({input});
}

// On the cpu engine none recurs, since an alias has to be a holder, which hears of writes.
bool RepeatedLoan::fits(std::span<const at::Tensor* const> given) {
  for (size_t i = 0; engine_ && i < slots_.size(); ++i) {
    if (slots_[i].had(given[i]) != recurs(i)) return false;
  }
  return true;
}

void RepeatedLoan::keep_first(size_t tensors, size_t storages) {
  tensors_.keep_first(tensors), storages_.keep_first(storages);
  uses_.list.resize(storages), locations_.resize(storages);
  borrowed_tensors_ = tensors, borrowed_storages_ = storages;
  if (storages > 0) return;
  recurring_.clear();
  for (Slot& slot : slots_) slot.entry = kNone;
}

void RepeatedLoan::lay_out(std::span<const at::Tensor* const> given) {
  keep_first(0, 0);
  for (size_t i = 0; i < slots_.size(); ++i) {
    Slot& slot = slots_[i];
    if (!slot.had(given[i])) continue;
    declare(*given[i], role_of(slot.input));
    slot.entry = tensors_.of_owner(slot.tensor) - tensors_.begin();
  }
  for (size_t i = 0; i < storages_.size(); ++i) {
    recurring_.push_back({uses_.list[i].intent, locations_[i].alignment});
  }
  for (const LentTensor& lent : tensors_) ++recurring_[lent.storage].references;
  borrowed_tensors_ = tensors_.size(), borrowed_storages_ = storages_.size();
}

void RepeatedLoan::start(std::span<const at::Tensor* const> given) {
  if (!fits(given)) lay_out(given);
  for (size_t i = 0; i < recurring_.size(); ++i) {
    const size_t nbytes = storages_[i].owner->nbytes();
    uses_.list[i].intent = recurring_[i].intent;
    locations_[i] = {
        .alignment = recurring_[i].alignment, .used = nbytes, .first = 0, .last = nbytes};
  }
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (recurs(i) || !given[i]) continue;
    check_lendable(*given[i]);
    slots_[i] = {slots_[i].input, given[i]->unsafeGetTensorImpl(),
                 storage_of(*given[i]).getWeakStorageImpl(), given[i]->key_set()};
    declare(*given[i], role_of(slots_[i].input));
  }
  open();
  is_open_ = true;
}

const at::Tensor& RepeatedLoan::alias_at(size_t position, const at::Tensor& owner) {
  if (!recurs(position)) return alias_of(owner);
  LentTensor& lent = tensors_[slots_[position].entry];
  const LentStorage& storage = storages_[lent.storage];
  if (lent.made.defined() && storage_of(lent.made).unsafeGetStorageImpl() == storage.alias_key() &&
      same_view(*lent.owner, *lent.made.unsafeGetTensorImpl(), storage.offset)) [[likely]] {
    return lent.made;
  }
  tensors_.forget_aliases(), storages_.forget_aliases();
  lent.made.reset();
  return alias_of(owner);
}

void RepeatedLoan::forget_the_others(std::span<const at::Tensor* const> given) {
  std::vector<at::Tensor> returned;
  for (size_t i = 0; i < slots_.size(); ++i) {
    if (slots_[i].input.is_returned && given[i] && !recurs(i)) returned.push_back(*given[i]);
  }
  keep_only(returned);
}

bool RepeatedLoan::are_storages_unshared() {
  for (size_t i = borrowed_tensors_; i < tensors_.size(); ++i) tensors_[i].made.reset();
  for (size_t i = 0; i < recurring_.size(); ++i) {
    c10::StorageImpl& alias = *storages_[i].made.unsafeGetStorageImpl();
    if (internals::references_to(alias) > recurring_[i].references || internals::context_of(alias))
      return false;
  }
  return true;
}

void RepeatedLoan::end(bool kept) {
  const bool was_open = std::exchange(is_open_, false);
  const auto let_go = c10::make_scope_exit([&] {
    uses_.end();
    uses_.left_behind.clear();
    kept || !was_open ? keep_first(0, 0) : keep_first(borrowed_tensors_, borrowed_storages_);
    for (Location& location : locations_) location.block.reset();
    owners_.clear(), extras_.reset();
  });
  if (!was_open) return;
  if (kept) make_aliases_holders(0, borrowed_storages_);
  finish();
}

}  // namespace unimem
