// Chooses the blocks that make way for a new one. See Note [What will be used latest leaves].
//
// A new block needs bytes side by side. So each of the first blocks to leave is taken with as many
// neighbours as that needs, and the cheapest such window is cleared. A neighbour that will be used
// soon does not cross the link: it moves within the GPU, and displaces another.
#pragma once

#include "residency/eviction.h"

namespace unimem {

struct Clearing {
  std::vector<BlockRef> blocks;  // Empty if no window can be had.
  std::vector<bool> moves;       // Which of them only change their place.
};

// A window whose mark is after `latest_mark` delays the copies into it and out of it.
Clearing plan_clearing(Engine& engine, size_t nbytes, eviction::Filler filler,
                       uint64_t latest_mark);

}  // namespace unimem
