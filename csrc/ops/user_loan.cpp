#include "ops/user_loan.h"

#include "engines/queue.h"
#include "ops/alias.h"

namespace unimem {

UserLoan::UserLoan(const std::vector<at::Tensor>& tensors, Engine* engine) : engine_(engine) {
  queue::fence();
  if (engine) loan_.emplace(*engine, EngineLoan::Term::Unbound);
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(on_unimem(tensor), "lend() takes unimem tensors, and got one on ",
                     tensor.device(), ". Move it with .to(\"unimem\"), which copies nothing.");
    TORCH_CHECK_TYPE(is_dense(tensor) && has_plain_bytes(tensor),
                     "lend() takes plain dense tensors. Lend the tensors inside this one.");
    TORCH_CHECK_TYPE(!engine || engine->supports(tensor.scalar_type()), "The engine lacks ",
                     tensor.scalar_type(), ". Convert the tensor, or pass engine=\"cpu\".");
    // Any of them may be written, which must not reach a copy-on-write twin.
    tensor.storage().mutable_data();
    aliases_.push_back(engine ? loan_->lend(tensor, /*written=*/true)
                              : shared_alias(tensor, c10::kCPU));
  }
}

void UserLoan::close() {
  if (!loan_) return;
  engine_->fence();
  loan_->settle();
  loan_.reset();
}

}  // namespace unimem
