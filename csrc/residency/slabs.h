// The GPU's memory that we lay out ourselves, once that is short.
//
// Note [Slabs, since holes cost waits]
// torch's cache cannot join the bytes of two evicted weights for a larger request. It has to give
// them back to the driver, which waits for the GPU. So we take a few large slabs from it, and cut
// them up. Neighbours can then make room together, and we know which kernel last used each free
// piece, which is all that a copy into it has to wait for.
#pragma once

#include <c10/util/FunctionRef.h>

#include "storage/gpu_blocks.h"

namespace unimem::slabs {

constexpr size_t kAlignment = 512;  // That of the GPU's allocator.

// What a block takes of a slab.
inline size_t padded(size_t nbytes) {
  return (nbytes + kAlignment - 1) / kAlignment * kAlignment;
}

// With `only_below` it is for small blocks, which would stand in the way of large ones elsewhere.
void add_slab(Engine& engine, c10::DataPtr bytes, size_t nbytes, size_t only_below = 0);
// Gives the empty ones back to torch's allocator. False if there were none.
bool release_empty_slabs();

// Null if no free run is long enough. Results come from the high end of a run, and soon die there.
BlockRef take_for_kernel(Engine& engine, size_t nbytes);
// So copies take the low end. The block's mark is at most `latest`.
BlockRef take_for_copy(Engine& engine, size_t nbytes, uint64_t latest = UINT64_MAX);

// Whether such a block may lie in the slab that this one is in.
bool may_hold(const Ownership&, const GpuBlock& neighbour, const Engine& engine, size_t nbytes);

// Pieces side by side in one slab.
struct Window {
  const char *begin = nullptr, *end = nullptr;
  double cost = INFINITY;
  uint64_t mark = 0;            // No kernel after it has used them.
  uint64_t mark_of_copied = 0;  // The same for the blocks whose bytes have to be copied out.
  bool has_moves = false;

  size_t size() const { return end - begin; }
};
// What it takes to get a block out of the way.
struct Removal {
  double cost = INFINITY;  // So it is for one that has to stay.
  bool is_a_move = false;
};
using Price = c10::function_ref<Removal(const GpuBlock&)>;

// One of at least `nbytes` that starts as the piece at `seed`, and grows on its cheaper side.
Window window_around(const Ownership&, const void* seed, size_t nbytes, Price price);
// The longest free run and, if asked, the ends of each slab.
std::vector<const void*> other_seeds(const Ownership&, const Engine& engine, bool with_ends);
Window cheapest_slab(const Ownership&, Price price);
// Its blocks, and new ones for its free pieces. Nothing else gets those bytes while they live.
std::vector<BlockRef> claim(const Ownership&, const Window& window);

}  // namespace unimem::slabs
