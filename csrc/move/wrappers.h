// A wrapper, such as a jagged or a masked tensor, is a Python subclass around dense tensors. Its
// only way to change device is its `_to_copy`, which calls `_to_copy` on those. So it is moved by
// running that, with the inner calls made moves.
#pragma once

namespace unimem {

// While it is set, this thread's `_to_copy` of a plain tensor to another device moves.
inline thread_local bool inner_copies_are_moves = false;

void register_wrapper_moves();

}  // namespace unimem
