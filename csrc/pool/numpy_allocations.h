// The pool's cache gives way to NumPy's arrays, as it does to the CPU's tensors.
#pragma once

namespace unimem::pool {

// NumPy's own hook holds for one thread, and its arrays show which hook made them. So we rebind
// the allocation functions that NumPy imports. See Note [Some calls are rebound].
void give_way_to_numpy();

}  // namespace unimem::pool
