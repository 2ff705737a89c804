// A jagged nested tensor is a Python subclass around dense tensors. Its only way to change device
// is its `_to_copy`, which calls `_to_copy` on its values and `to` on its offsets. So it is moved
// by running that, with the inner `_to_copy` made a move.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

inline bool is_jagged(const at::Tensor& tensor) {
  return tensor.is_nested() && tensor.layout() == at::kJagged;
}

// The jagged tensor around the moved values and offsets. Knows nothing of autograd.
at::Tensor move_jagged_parts(const at::Tensor& source, c10::Device device);

void register_jagged_moves();

}  // namespace unimem
