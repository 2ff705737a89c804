// The short way through the bridge, for a call of torch's own op whose operands are all plain:
// dense, on one unimem device, and within the engine's reach as they are. Most calls are like that,
// and it looks at each operand once.
//
// Most of its code runs once for each op, so its time is that of fetching the code. Branches are
// marked to keep the cpu engine's usual path in one piece, since a GPU's launch costs far more.
#pragma once

#include <c10/util/FunctionRef.h>

#include "tensor/loan.h"

namespace unimem {

class PlainCall {
 public:
  explicit PlainCall(std::string_view op) : op_(op) {}

  // Each of the next six is false if the call has to go the long way. It has changed nothing
  // then.

  // For each tensor, in order. It must outlive this. One that comes twice gets one alias, unless it
  // is `apart`. Those come before any that is written.
  bool admit(const at::Tensor& operand, bool written, bool apart = false);
  // For a CPU tensor that the op takes from the CPU on every device, and does not resize.
  bool admit_from_host(const at::Tensor& operand);
  bool admit(const at::Generator& generator);
  // For an op that has no tensor operand.
  bool admit(c10::Device device);
  // After the last.
  bool choose_engine();
  // After the caller has found that the engine can run the op.
  bool reach_operands();

  Engine* engine() const { return engine_; }  // Null for the cpu engine.
  c10::Device device() const { return device_; }
  bool writes() const { return writes_; }

  // From here on the call goes this way.
  void lend(Loan::Aliases kind);
  // For each tensor again, in the same order.
  const at::Tensor& alias_of(const at::Tensor& operand);
  // Or all of them in a row, if each of the `count` tensors has an alias of its own. Else null.
  const at::Tensor* aliases_if_so_many(size_t count) const;
  // Calls the kernel and finishes the loan. What a GPU's kernel throws is returned, for
  // bridge_after_refusal().
  std::exception_ptr run(c10::function_ref<void()> kernel);

  at::Tensor take_back(at::Tensor result) { return loan_->take_back(std::move(result), device_); }

 private:
  // Beyond so many operands, comparing each with all others would cost more than the long way.
  static constexpr size_t kMostCompared = 16;

  bool reach_each();

  const std::string_view op_;
  c10::Device device_ = c10::kCPU;
  Engine* engine_ = nullptr;
  bool writes_ = false;
  bool has_joint_bytes_ = false;  // Shared or copy-on-write.
  bool has_some_apart_ = false;
  bool needs_cpu_engine_ = false;
  bool needs_joined_storages_ = false;
  bool needs_whole_aliases_ = false;
  size_t next_ = 0;
  c10::SmallVector<PlainOperand, 8> operands_;
  std::optional<Loan> loan_;
};

}  // namespace unimem
