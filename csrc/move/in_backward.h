// Note [A retag looks unshared]
// Autograd keeps a gradient as `.grad`, or adds into it, when it believes that it alone holds it.
// A retag has a tensor and a storage of its own, so it always looks that way. Inside a backward
// pass a move may therefore retag only what nobody else can see. The exception is a checkpoint's
// second forward, which makes no gradients and has to share as its first did.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

bool is_in_backward();

// Whether a retag of the tensor could let autograd write bytes that others see.
bool may_become_a_shared_gradient(const at::Tensor& tensor);

}  // namespace unimem
