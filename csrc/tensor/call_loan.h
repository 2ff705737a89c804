// The loan for one call of a kernel, which may resize its operands or keep their aliases.
#pragma once

#include "tensor/loan.h"

namespace unimem {

// The caller keeps the operands alive for as long as the loan. finish() comes before take_back().
class CallLoan final : public Loan {
 public:
  enum class Outcome { Returned, Threw };

  CallLoan(Engine* engine, Kernel kernel);
  // Makes any alias that the kernel kept an owner of its bytes.
  ~CallLoan();

  // Passes the door. See Note [Two doors]. A kernel that touches no bytes waits for no GPU.
  void open(bool leaves_bytes_alone);

  // Call it once the kernel has returned or thrown. It carries resizes, changes of stride or
  // storage and staged values over to the owners.
  void finish(Outcome outcome);

 private:
  void own_if_kept(const LentStorage& lent, const c10::Storage& alias);
  void settle_growth(LentStorage& lent);
  void settle_overwrites(Outcome outcome);
  void settle_tensor(const LentTensor& lent, Outcome outcome);
  bool still_shows_parts(const at::Tensor& alias, const at::Tensor& owner);

  const size_t first_spare_;
  bool is_finished_ = false;
};

}  // namespace unimem
