// A plain call that writes nothing may also read sparse operands, on the cpu engine. Their parts
// are lent as plain operands. It is a class apart, so that dense calls do not pay for it.
#pragma once

#include "bridge/plain_call.h"

namespace unimem {

class SparseCall : public PlainCall {
 public:
  using PlainCall::PlainCall;
  SparseCall(const SparseCall&) = delete;
  SparseCall& operator=(const SparseCall&) = delete;

  // Before the loan ends, which would take the parts in the aliases for kept ones.
  ~SparseCall() {
    for (auto& [owner, alias] : sparse_) {
      if (alias.defined()) SpareAliases::of_this_thread().give_back_shell(std::move(alias));
    }
  }

  bool admit(const at::Tensor& operand, bool written) {
    if (!is_coo_or_compressed(operand)) return PlainCall::admit(operand, written);
    if (written || !on_unimem(operand) || !has_plain_bytes(operand)) return false;
    if (find(operand)) return true;
    sparse_.push_back({&operand, {}});
    bool plain = true;
    for_each_part(operand, [&](const at::Tensor& part) {
      plain = plain && PlainCall::admit(part, /*written=*/false);
    });
    return plain;
  }

  bool choose_engine() { return PlainCall::choose_engine() && !engine() && !writes(); }

  const at::Tensor& alias_of(const at::Tensor& operand) {
    Operand* lent = find(operand);
    if (!lent) return PlainCall::alias_of(operand);
    if (lent->alias.defined()) return lent->alias;
    const auto of_part = [this](const at::Tensor& part) { return PlainCall::alias_of(part); };
    lent->alias = sparse_alias_on(operand, c10::kCPU, of_part,
                                  SpareAliases::of_this_thread().take_shell(operand));
    mirror_requires_grad(operand, lent->alias);
    return lent->alias;
  }

  const at::Tensor* aliases_if_so_many(size_t) const { return nullptr; }

  at::Tensor take_back(at::Tensor result) {
    for (const auto& [owner, alias] : sparse_) {
      if (alias.is_same(result)) return *owner;
    }
    return PlainCall::take_back(std::move(result));
  }

 private:
  struct Operand {
    const at::Tensor* owner;
    at::Tensor alias;
  };

  Operand* find(const at::Tensor& operand) {
    for (Operand& known : sparse_) {
      if (known.owner->is_same(operand)) return &known;
    }
    return nullptr;
  }

  c10::SmallVector<Operand, 2> sparse_;
};

}  // namespace unimem
