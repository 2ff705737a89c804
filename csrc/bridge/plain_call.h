// The short way through the bridge, for a call of torch's own op whose operands are all plain:
// dense, on one unimem device, and within the engine's reach as they are. Most calls are like that,
// and it looks at each operand once.
#pragma once

#include <c10/util/FunctionRef.h>

#include "tensor/loan.h"

namespace unimem {

class PlainCall {
 public:
  explicit PlainCall(std::string_view op) : op_(op) {}

  // Each of the next three is false if the call has to go the long way. It has changed nothing
  // then.

  // For each tensor, in order. It must outlive this. One that comes twice gets one alias, unless it
  // is `apart`, which no operand of a call that writes may be.
  bool admit(const at::Tensor& operand, bool written, bool apart = false);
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
  // Calls the kernel and finishes the loan. What a GPU's kernel throws is returned, for
  // bridge_after_refusal().
  std::exception_ptr run(c10::function_ref<void()> kernel);

  at::Tensor take_back(at::Tensor result) { return loan_->take_back(std::move(result), device_); }

 private:
  // Beyond so many operands, comparing each with all others would cost more than the long way.
  static constexpr size_t kMostCompared = 16;

  const std::string_view op_;
  c10::Device device_ = c10::kCPU;
  Engine* engine_ = nullptr;
  bool writes_ = false;
  size_t next_ = 0;
  c10::SmallVector<PlainOperand, 8> operands_;
  std::optional<Loan> loan_;
};

}  // namespace unimem
