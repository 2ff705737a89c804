// Lends operands that a kernel only reads, in aliases that each thread reuses. It is the bridge's
// short cut: no boxing, no allocation and no lock, for calls that need none of Loan's care.
#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/Tensor.h>

namespace unimem {

class ReadLoan {
 public:
  static constexpr size_t kMostOperands = 16;

  ReadLoan();
  ReadLoan(const ReadLoan&) = delete;
  ReadLoan& operator=(const ReadLoan&) = delete;
  // Makes any alias that the kernel kept an owner of its bytes.
  ~ReadLoan();

  // Whether an argument can take the short cut. Ask this of every argument before lending any.
  bool accepts(const at::Tensor& operand);
  bool accepts(const at::ITensorListRef& operands);
  bool accepts(const std::optional<at::Tensor>&) = delete;
  bool accepts(const auto&) { return true; }

  // That of the accepted operands, or the CPU if all were Python numbers.
  c10::Device device() const { return device_; }

  const at::Tensor& lend(const at::Tensor& operand);
  at::ITensorListRef lend(const at::ITensorListRef& operands);  // One list for each loan.
  const auto& lend(const auto& other) { return other; }

  // The kernel's result as a tensor on device(), without a copy.
  at::Tensor adopt(at::Tensor result) const;

 private:
  struct Shelf;

  Shelf& shelf_;
  const size_t first_;  // A kernel may call another unimem op, whose loan stacks on this one.
  size_t accepted_ = 0;
  c10::Device device_ = c10::kCPU;
};

}  // namespace unimem
