// The blocks in a GPU's own memory, in the order in which they are to leave it.
//
// Note [What will be used latest leaves]
// Programs loop, so a block's last uses predict its next. One that is overdue, or has no past, is
// expected as far ahead as its last use lies behind. Bytes that only the GPU has cross the link
// twice, so they count half as far. Some blocks count far less: small ones free little, very large
// ones cannot cross beside kernels, and a result will probably die before it has to come back.
//
// Nothing is ranked until the GPU is short of room. From then on a block is taken out at each use,
// and put back at the next op, so each use costs O(log n).
#pragma once

#include "storage/gpu_blocks.h"

namespace unimem::ranking {

constexpr size_t kSmallIsOneIn = 4096;  // Of the limit.

bool is_on();
// Whether much that only the GPU had, such as an optimizer's state, has had to leave. Hold the
// lock.
bool is_writing_back();
// `limit` is the GPU's room. False if it was on.
bool start(const Ownership&, size_t limit);
void stop(const Ownership&);

// For a block that is being used, or has changed its kind.
void note_use(const Ownership&, GpuBlock& block);
void remove(const Ownership&, GpuBlock& block);

// Ranks those that are idle again, and gives them the `mark`. With `thoroughly`, it also looks at
// those that were found busy for long.
void catch_up(const Ownership&, uint64_t mark, bool thoroughly = false);

// In how many ops a ranked block will be used, as the note counts them.
double distance(const GpuBlock& block);
// A few idle blocks that are among the first to leave, the very first in front.
c10::SmallVector<GpuBlock*, 32> candidates(const Ownership&);

bool is_idle(const GpuBlock& block);

}  // namespace unimem::ranking
