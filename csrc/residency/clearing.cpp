#include "residency/clearing.h"

#include "engines/native_results.h"
#include "residency/budget.h"
#include "residency/departure.h"
#include "residency/link.h"
#include "residency/slabs.h"
#include "storage/ranking.h"

namespace unimem {
namespace {

using eviction::Filler;

// Of the limit: the bytes that a copy's call is worth, and a block that few windows can hold.
constexpr size_t kOverheadIsOneIn = 1 << 16, kLargeIsOneIn = 64;
// While replicas make all the room, a better overlap is worth no download.
constexpr double kFirstWriteBacks = 4;

// What a window's delay costs, in evictions of as many bytes of the first block to leave.
double cost_of_delay(const slabs::Window& window, Filler filler, uint64_t latest_mark) {
  constexpr double kBesideFewKernels = 0.5, kBesideNone = 2.5, kBehindMoves = 4;
  const bool uploads = filler == Filler::Upload;  // Its op has not yet left a mark.
  const uint64_t mark = filler == Filler::Kernel ? window.mark_of_copied : window.mark;
  const double of_mark = mark <= latest_mark             ? 0
                         : mark < next_mark() - !uploads ? kBesideFewKernels
                                                         : kBesideNone;
  return of_mark + (uploads && window.has_moves ? kBehindMoves : 0);
}

}  // namespace

Clearing plan_clearing(Engine& engine, size_t nbytes, Filler filler, uint64_t latest_mark) {
  const size_t limit = budget::limit(engine);
  const Ownership lock;
  auto first = ranking::candidates(lock);
  const auto stays = [&](const GpuBlock* block) { return !departure::may_leave(lock, *block); };
  first.erase(std::remove_if(first.begin(), first.end(), stays), first.end());
  if (first.empty()) return {};
  if (!first[0]->is_in_slab || &first[0]->engine != &engine)
    return {{BlockRef::reclaim_copy(first[0])}, {false}};
  const double farthest = ranking::distance(*first[0]);
  // Only a smaller one moves, so that making room for it comes to an end. An upload would have to
  // wait for the move, which a replica is worth only if it is about to be used.
  const auto moves = [&](const GpuBlock& block) {
    return block.nbytes < nbytes && block.rank &&
           ranking::distance(block) <
               farthest / (filler == Filler::Upload && block.replica_of ? 8 : 2) &&
           possible_captures == 0;
  };
  const auto price = [&](const GpuBlock& block) -> slabs::Removal {
    if (stays(&block)) return {};
    const double reluctance = block.replica_of || ranking::is_writing_back() ? 1 : kFirstWriteBacks;
    const double distance = moves(block) ? farthest / 2 : ranking::distance(block) / reluctance;
    return {(block.nbytes + limit / kOverheadIsOneIn) / distance, moves(block)};
  };
  slabs::Window best;
  const auto consider = [&](const void* seed) {
    slabs::Window window = slabs::window_around(lock, seed, nbytes, price);
    if (window.cost == 0) return;  // It is all free, and was too late for the caller.
    window.cost *= std::sqrt(nbytes / (window.size() + 1.));  // The rest of it is of some use.
    window.cost += cost_of_delay(window, filler, latest_mark) * nbytes / farthest;
    if (window.cost < best.cost) best = window;
  };
  for (const GpuBlock* block : first) {
    if (slabs::may_hold(lock, *block, engine, nbytes)) consider(block->address());
  }
  for (const void* seed : slabs::other_seeds(lock, engine, nbytes > limit / kLargeIsOneIn))
    consider(seed);
  Clearing clearing{slabs::claim(lock, best), {}};
  for (const BlockRef& block : clearing.blocks) clearing.moves.push_back(moves(*block));
  return clearing;
}

}  // namespace unimem
