// A wrapper, such as a jagged or a masked tensor, is a Python subclass around dense tensors. Its
// only way to change device is its `_to_copy`, which calls `_to_copy` on those. So it is moved by
// running that, with the inner calls made moves.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

inline bool is_jagged(const at::Tensor& tensor) {
  return tensor.is_nested() && tensor.layout() == at::kJagged;
}

// While one lives that is `on`, this thread's `_to_copy` of a plain tensor to another device moves.
class InnerCopiesAreMoves {
 public:
  explicit InnerCopiesAreMoves(bool on);
  InnerCopiesAreMoves(const InnerCopiesAreMoves&) = delete;
  InnerCopiesAreMoves& operator=(const InnerCopiesAreMoves&) = delete;
  ~InnerCopiesAreMoves();

 private:
  const bool outer_;
};

// The jagged tensor around the moved values and offsets. Knows nothing of autograd.
at::Tensor move_jagged_parts(const at::Tensor& source, c10::Device device);

void register_wrapper_moves();

}  // namespace unimem
