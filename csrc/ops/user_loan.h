// Native aliases for kernels that we do not launch: those of lend(), and compiled graphs.
#pragma once

#include "ops/engine_loan.h"

namespace unimem {

class UserLoan {
 public:
  // A null `engine` is the cpu engine. Waits for all queued work.
  explicit UserLoan(Engine* engine);

  // `written` has the positions of the tensors that may be written. The aliases own their bytes.
  std::vector<at::Tensor> lend(const std::vector<at::Tensor>& tensors,
                               const std::vector<size_t>& written);

  // Native results as tensors on `device`.
  std::vector<at::Tensor> adopt(const std::vector<at::Tensor>& results, c10::Device device);

  // Waits for the kernels, and writes staged values back.
  void close();

 private:
  Engine* engine_;
  std::optional<EngineLoan> loan_;
};

}  // namespace unimem
