#include "ops/user_loan.h"

#include "engines/queue.h"
#include "ops/alias.h"

namespace unimem {

UserLoan::UserLoan(Engine* engine) : engine_(engine) {
  queue::fence();
  if (engine) loan_.emplace(*engine, EngineLoan::Term::Unbound);
}

std::vector<at::Tensor> UserLoan::lend(const std::vector<at::Tensor>& tensors,
                                       const std::vector<size_t>& written) {
  std::vector<at::Tensor> aliases;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(on_unimem(tensor), "lend() takes unimem tensors, and got one on ",
                     tensor.device(), ". Move it with .to(\"unimem\"), which copies nothing.");
    TORCH_CHECK_TYPE(is_dense(tensor) && has_plain_bytes(tensor),
                     "lend() takes plain dense tensors. Lend the tensors inside this one.");
    TORCH_CHECK_TYPE(!engine_ || engine_->supports(tensor.scalar_type()), "The engine lacks ",
                     tensor.scalar_type(), ". Convert the tensor, or pass engine=\"cpu\".");
    // The kernel takes a raw pointer, and a write through it must not reach a copy-on-write twin.
    tensor.storage().mutable_data();
    aliases.push_back(
        loan_ ? loan_->lend(tensor, std::count(written.begin(), written.end(), aliases.size()))
              : shared_alias(tensor, c10::kCPU));
  }
  return aliases;
}

std::vector<at::Tensor> UserLoan::adopt(const std::vector<at::Tensor>& results,
                                        c10::Device device) {
  std::vector<at::Tensor> adopted;
  for (const at::Tensor& result : results) {
    adopted.push_back(loan_ ? loan_->adopt(result, device) : shared_alias(result, device));
  }
  return adopted;
}

void UserLoan::close() {
  if (!loan_) return;
  engine_->fence();
  queue::fence();
  loan_->settle();
  loan_.reset();
}

}  // namespace unimem
