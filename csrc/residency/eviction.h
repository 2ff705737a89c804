// Makes room in a GPU's own memory. See Note [What will be used latest leaves].
#pragma once

#include "storage/gpu_blocks.h"

namespace unimem::eviction {

// What writes a new block first.
enum class Filler { Kernel, Upload, Move };

// A new block, or null if no room can be made.
BlockRef allocate_block(Engine& engine, size_t nbytes, Filler filler = Filler::Kernel);

// The same, but only if it fits with nothing evicted.
BlockRef block_if_it_fits(Engine& engine, size_t nbytes);

// For the end of the GPU's door.
void note_op(Engine& engine);

// For empty_cache(). A replica that has come back since an earlier call, and has been used since
// the last, stays: a loop that calls it at each step would otherwise upload its model at each.
void drop_cached_replicas(Engine& engine);

// For a driver that has run out of memory for a kernel or a handle.
void give_room_to_driver(Engine& engine);

}  // namespace unimem::eviction
