// torch.unimem.lend(): native aliases for kernels that the user launches.
#pragma once

#include "ops/engine_loan.h"

namespace unimem {

class UserLoan {
 public:
  // A null `engine` is the cpu engine. Waits for all queued work.
  UserLoan(const std::vector<at::Tensor>& tensors, Engine* engine);

  const std::vector<at::Tensor>& aliases() const { return aliases_; }

  // Waits for the user's kernels, and writes staged values back.
  void close();

 private:
  Engine* engine_;
  std::optional<EngineLoan> loan_;
  std::vector<at::Tensor> aliases_;
};

}  // namespace unimem
