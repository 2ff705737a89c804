// Note [A retag looks unshared]
// Autograd keeps a gradient as `.grad`, or adds into it, when it believes that it alone holds it.
// A retag has a tensor and a storage of its own, so it always looks that way. Inside a backward
// pass a move therefore never shares. The exception is a checkpoint's second forward, which makes
// no gradients and has to share as its first did.
#pragma once

#include <c10/core/Device.h>

#include <optional>

#include "base/scoped.h"

namespace unimem {

// Whether a sharing move could now let autograd write bytes that others see.
bool may_be_moving_a_gradient();

// While one lives, this thread's moves to a label go to the GPU behind it, as autograd's of a 0-dim
// gradient must. See Note [A node needs the accelerator's stream].
class RelabelledGpu {
 public:
  explicit RelabelledGpu(c10::DeviceType type);

  // A unimem index that no real device has.
  static c10::Device label(c10::Device gpu);
  static std::optional<c10::Device> behind(c10::Device label);

 private:
  const Scoped<std::optional<c10::DeviceType>> type_;
};

}  // namespace unimem
