// Note [A shape is not shared]
// t_(), squeeze_() and their kin change one tensor's shape and no bytes, so the other side of a
// move must not notice. torch treats them as writes: it moves on the version counter, which both
// sides share, and for a view it rewrites the base's history. We keep the history to the one
// tensor, and put the counter back unless a backward pass may have saved that tensor.
#pragma once

namespace unimem {

// Also lets a move's result take detach_(), as on a discrete device.
void register_in_place_shapes();

}  // namespace unimem
