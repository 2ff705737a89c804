// Has a GPU's kernels allocate through us: from our pool, so that their results are born in unified
// memory, or on a GPU with memory of its own from torch's allocator, once room has been made.
//
// Note [The GPU's allocator is diverted]
// Kernels call their device's caching allocator directly. torch's way to divert it, a MemPool,
// does not fit: C++ can enter one only if built against the vendor's SDK, one that stays entered
// turns off empty_cache() and the retry after running out of memory for the user's own GPU tensors,
// and its blocks would be a second cache that our statistics and limits cannot see into. So we
// replace virtual functions of that allocator: those that allocate, and the one that hears of a
// use on another stream. Outside a NativeResults they forward to torch's, for which replicas make
// room.
#pragma once

#include "engines/engine.h"

namespace unimem {

// Opens the engine of a GPU. From then on we hear of its copies, captures and side streams.
Engine* open_gpu(c10::Device gpu);
// Call it before the engine's first op. Native moves do without.
void divert_allocator(Engine& engine);

// The host's address of bytes that a kernel has allocated from the pool, or null for any others.
void* pool_address(const c10::DataPtr& native);

}  // namespace unimem
