// The loan for a compiled graph, whose inputs are mostly the same at each call.
//
// Note [Recurring inputs keep their aliases]
// Making an alias costs more than finding a weight's bytes. So an input that was there at the last
// call too keeps its place in the loan's tables, and its alias. That alias only borrows the bytes,
// and between calls the loan holds nothing alive and in place. The other inputs come after these in
// the tables, and are lent as any OpenLoan does, so that the graph can free them early.
#pragma once

#include "tensor/open_loan.h"

namespace unimem {

class RepeatedLoan final : public OpenLoan {
 public:
  struct Input {
    bool is_written, is_returned;
  };

  RepeatedLoan(Engine* engine, const std::vector<Input>& inputs, bool wants_a_graph);

  // `given` has null where an input is not lent. The caller keeps those that recur() alive until
  // end(), which it must call even if this throws.
  void start(std::span<const at::Tensor* const> given);
  bool recurs(size_t position) const { return slots_[position].entry != kNone; }
  // For each input that is lent, and then forget_the_others().
  const at::Tensor& alias_at(size_t position, const at::Tensor& owner);
  void forget_the_others(std::span<const at::Tensor* const> given);

  // Whether the recurring aliases' storages have no holders but the loan and its tensors.
  bool are_storages_unshared();
  // If somebody has `kept` an alias, all become owners of their bytes, and the next call makes new
  // ones.
  void end(bool kept);

 private:
  static constexpr size_t kNone = SIZE_MAX;

  struct Slot {
    bool had(const at::Tensor* given) const;

    Input input;
    // The last input. A weak reference to the tensor itself would make swap_tensors() refuse it.
    const c10::TensorImpl* tensor = nullptr;
    std::optional<WeakStorage> storage = {};
    c10::DispatchKeySet keys = {};
    size_t entry = kNone;  // Its position among the loan's tensors.
  };
  struct Recurring {
    Intent intent;
    size_t alignment, references = 1;
  };

  bool fits(std::span<const at::Tensor* const> given);
  void lay_out(std::span<const at::Tensor* const> given);
  void keep_first(size_t tensors, size_t storages);

  std::vector<Slot> slots_;
  std::vector<Recurring> recurring_;
  bool is_open_ = false;
};

}  // namespace unimem
