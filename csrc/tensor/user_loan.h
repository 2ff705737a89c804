// Native aliases for kernels that we do not launch: those of lend(), and compiled graphs.
#pragma once

#include <unordered_set>

#include "tensor/engine_loan.h"
#include "tensor/loan.h"

namespace unimem {

class UserLoan {
 public:
  using Positions = std::unordered_set<size_t>;

  // A null `engine` is the cpu engine. Waits for all queued work.
  explicit UserLoan(Engine* engine);

  // The aliases own their bytes. `returned` has the positions of those that a result may view. The
  // loan need not keep the others alive.
  std::vector<at::Tensor> lend(const std::vector<at::Tensor>& tensors, const Positions& returned);

  // Native results as tensors on `device`. Those that are, or view, each other or an operand still
  // do afterwards. See Note [A retag looks unshared].
  std::vector<at::Tensor> adopt(const std::vector<at::Tensor>& results, c10::Device device);

  // Waits for the kernels, and writes staged values back.
  void close();

 private:
  Engine* engine_;
  std::optional<EngineLoan> loan_;
  std::optional<Loan> host_loan_;
};

}  // namespace unimem
