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

// While one lives, this thread's moves to a label go to the GPU behind it, as autograd's of a 0-dim
// gradient must. See Note [A node needs the accelerator's stream].
class RelabelledGpu {
 public:
  explicit RelabelledGpu(c10::DeviceType type);
  RelabelledGpu(const RelabelledGpu&) = delete;
  RelabelledGpu& operator=(const RelabelledGpu&) = delete;
  ~RelabelledGpu();

  // A unimem index that no real device has.
  static c10::Device label(c10::Device gpu);
  static std::optional<c10::Device> behind(c10::Device label);

 private:
  const std::optional<c10::DeviceType> outer_;
};

}  // namespace unimem
