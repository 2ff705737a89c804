// Takes slabs from torch's allocator, and gives them back. See Note [Slabs, since holes cost
// waits].
#pragma once

#include "storage/gpu_blocks.h"

namespace unimem::gathering {

// One from torch's allocator, or null if there is no room.
BlockRef loose_block(Engine& engine, size_t nbytes);

// False if there is no room for a slab that holds `least` bytes.
bool add_slab(Engine& engine, size_t least);

// The idle blocks that torch's allocator gave us one by one. The first to leave is last.
std::vector<BlockRef> loose_blocks();

// Evicts the first to leave for a slab's room, and moves the others into slabs. It waits for each.
void gather(Engine& engine);

// The reverse, for slabs that are mostly empty. The next shortage starts anew.
void scatter(Engine& engine);

// Gives torch's allocator `nbytes` back, or all that it can. False if that was nothing.
bool give_way(Engine& engine, size_t nbytes);

}  // namespace unimem::gathering
