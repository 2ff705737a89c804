// Note [Replays assume the base's offset]
// Once a chain of views has a function to replay, as a move or conj() gives it, autograd records
// the slices in it by their absolute offsets. After an in-place op it replays the chain on a
// gradient buffer that starts at zero. If the base starts elsewhere, as a moved slice does, the
// gradient would go to the wrong elements. So such a chain first puts the buffer at the base's
// offset, behind unused bytes, which the gradient's storage keeps.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

// For a new autograd view. The views taken from it inherit the step.
void replay_at_the_bases_offset(const at::Tensor& view);

void register_view_replays();

}  // namespace unimem
