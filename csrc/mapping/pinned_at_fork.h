// Note [A child gets no large pinned tensor]
// Linux cannot share a pinned private page with a child, so fork() copies it. Each worker of a
// loader would cost a whole model. So where a driver pins, the child gets neither the pool's cache
// nor any large tensor that only the device holds, and using one there is an error, as on CUDA.
#pragma once

namespace unimem {

// Call it once an engine's driver may pin memory.
void keep_pinned_tensors_from_children();

}  // namespace unimem
