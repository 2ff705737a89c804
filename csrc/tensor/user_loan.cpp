#include "tensor/user_loan.h"

#include "engines/queue.h"
#include "storage/deferred_copy.h"
#include "tensor/alias.h"

namespace unimem {

UserLoan::UserLoan(Engine* engine) : engine_(engine) {
  queue::fence();
  if (engine) {
    loan_.emplace(*engine, EngineLoan::Term::Unbound);
  } else {
    host_loan_.emplace(Loan::Aliases::Own);
  }
}

std::vector<at::Tensor> UserLoan::lend(const std::vector<at::Tensor>& tensors,
                                       const Positions& returned) {
  std::vector<at::Tensor> aliases;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(on_unimem(tensor), "lend() takes unimem tensors, and got one on ",
                     tensor.device(), ". Move it with .to(\"unimem\"), which copies nothing.");
    TORCH_CHECK_TYPE(is_dense(tensor) && has_plain_bytes(tensor),
                     "lend() takes plain dense tensors. Lend the tensors inside this one.");
    TORCH_CHECK_TYPE(!engine_ || engine_->supports(tensor.scalar_type()), "The engine lacks ",
                     tensor.scalar_type(), ". Convert the tensor, or pass engine=\"cpu\".");
    // The kernel takes a raw pointer, and a write through it must not reach a copy-on-write twin.
    materialize(tensor.storage());
    if (loan_) {
      aliases.push_back(loan_->lend(tensor, /*written=*/true));
    } else if (returned.contains(aliases.size())) {
      aliases.push_back(host_loan_->lend(tensor, /*written=*/false));
    } else {
      aliases.push_back(shared_alias(tensor, c10::kCPU));
    }
  }
  return aliases;
}

std::vector<at::Tensor> UserLoan::adopt(const std::vector<at::Tensor>& results,
                                        c10::Device device) {
  std::vector<at::Tensor> adopted;
  ska::flat_hash_map<const void*, at::Tensor> seen;
  for (const at::Tensor& result : results) {
    at::Tensor& ours = seen[result.unsafeGetTensorImpl()];
    if (!ours.defined())
      ours = loan_ ? loan_->adopt(result, device) : host_loan_->adopt(result, device);
    adopted.push_back(ours);
  }
  return adopted;
}

void UserLoan::close() {
  host_loan_.reset();
  if (!loan_) return;
  engine_->fence();
  queue::fence();
  loan_->settle();
  loan_.reset();
}

}  // namespace unimem
