// Note [Replays assume the base's offset]
// Once a chain of views has a function to replay, as a move or conj() gives it, autograd records
// the slices in it by their absolute offsets. After an in-place op it replays the chain on a
// gradient buffer that starts at zero. If the base starts elsewhere, as a moved slice does, the
// gradient would go to the wrong elements. So such a chain first puts the buffer at the base's
// offset, behind unused bytes, which the gradient's storage keeps.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

// Note [A moved view is replayed in one step]
// torch would replay a view of a moved tensor as the chain of ops that made it, from the base's
// present shape. That is wrong once the base has been reshaped in place, and each new view copies
// the whole chain. So we replace the chain by the view's place in the storage, and one move.

// Makes `alias`, which is `source` on another device, an autograd view of it.
at::Tensor as_moved_view(const at::Tensor& source, const at::Tensor& alias);

// Whether the tensor is a view across a move.
bool is_moved_view(const at::Tensor& tensor);

// Whether it is a move's own result, which on a discrete device is no view.
bool is_result_of_a_move(const at::Tensor& tensor);

// For a moved view whose shape has been changed in place.
void replay_in_its_new_shape(const at::Tensor& view);

// How many moved views hold `base`, or zero if that is not known.
size_t moved_views_of(const at::TensorBase& base);

void register_view_replays();

}  // namespace unimem
