// An open loan's two ends, for lend() and for compiled graphs.
#pragma once

#include <unordered_set>

#include "tensor/loan.h"

namespace unimem {

// Aliases that may be written. `returned` has the positions of those that a result may view. On the
// cpu engine the loan does not keep the others alive.
std::vector<at::Tensor> lend_all(Loan& loan, const std::vector<at::Tensor>& tensors,
                                 const std::unordered_set<size_t>& returned);

// Native results as tensors on `device`. Those that are, or view, each other or an operand still do
// afterwards. See Note [A retag looks unshared].
std::vector<at::Tensor> take_back_all(Loan& loan, const std::vector<at::Tensor>& results,
                                      c10::Device device);

}  // namespace unimem
