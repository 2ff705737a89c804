#include "residency/eviction.h"

#include <bit>

#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/side_work.h"
#include "residency/budget.h"
#include "residency/clearing.h"
#include "residency/departure.h"
#include "residency/gathering.h"
#include "residency/link.h"
#include "residency/slabs.h"
#include "storage/ranking.h"

namespace unimem::eviction {
namespace {

using budget::room;

// Ranking costs each op some time, so it ends when nothing has been evicted for so many.
constexpr uint64_t kOpsUntilRest = 1 << 17;

// Guarded by Lock::Ownership.
uint64_t latest_eviction = 0;
uint64_t marks_at_uploads[2] = {};  // The next mark at the last two of a large block, latest first.

std::atomic<size_t> requests_while_ranking{0}, unused_at_last_try{0}, limit_at_last_try{0};

// Blocks that have turned out to be in use. Pinned there, they are not chosen again.
using PassedOver = std::vector<BlockRef>;

// False if it was on.
bool start_ranking(Engine& engine) {
  const size_t limit = budget::limit(engine);
  const Ownership lock;
  latest_eviction = UseTimes::clock;
  if (!ranking::is_on()) requests_while_ranking = unused_at_last_try = limit_at_last_try = 0;
  return ranking::start(lock, limit);
}

// False if there was none to make.
bool clear(Engine& engine, const Clearing& clearing, PassedOver& passed_over) {
  for (size_t i = 0; i < clearing.blocks.size(); ++i) {
    GpuBlock& block = *clearing.blocks[i];
    const BlockRef place =
        clearing.moves[i] ? allocate_block(engine, block.nbytes, Filler::Move) : BlockRef();
    if (!(place ? departure::move_within_gpu(block, place) : departure::evict(block)))
      passed_over.push_back(clearing.blocks[i]);
  }
  return !clearing.blocks.empty();
}

// A large upload should run beside the kernel that uses the one before it.
uint64_t mark_to_start_by(Engine& engine, size_t nbytes, Filler filler) {
  const bool is_small = nbytes < budget::limit(engine) / ranking::kSmallIsOneIn;
  const Ownership lock;
  if (filler != Filler::Upload || is_small) return next_mark() - 2;
  if (marks_at_uploads[0] != next_mark())
    marks_at_uploads[1] = std::exchange(marks_at_uploads[0], next_mark());
  return marks_at_uploads[1];
}

BlockRef from_slabs(Engine& engine, size_t nbytes, Filler filler) {
  const uint64_t latest_mark = mark_to_start_by(engine, nbytes, filler);
  const auto take = [&](int patience = 3) {
    if (filler == Filler::Kernel) return slabs::take_for_kernel(engine, nbytes);
    BlockRef block;
    for (const uint64_t mark : {latest_mark, next_mark() - 1, UINT64_MAX}) {
      if (!block && patience-- > 0) block = slabs::take_for_copy(engine, nbytes, mark);
    }
    return block;
  };
  PassedOver passed_over;
  if (filler == Filler::Upload && nbytes >= budget::limit(engine) / ranking::kSmallIsOneIn) {
    if (BlockRef block = take(gpu_blocks.free_in_slabs < 3 * nbytes ? 1 : 2)) return block;
    if (!gathering::add_slab(engine, nbytes))
      clear(engine, plan_clearing(engine, nbytes, filler, latest_mark), passed_over);
  }
  for (bool has_looked_again = false; nbytes <= budget::limit(engine);) {
    if (BlockRef block = take()) return block;
    if (gathering::add_slab(engine, nbytes)) continue;
    start_ranking(engine), budget::note_miss(engine);
    if (clear(engine, plan_clearing(engine, nbytes, filler, latest_mark), passed_over)) continue;
    if (!std::exchange(has_looked_again, true)) {  // A copy would wait for the last op's operands.
      if (possible_captures == 0) join_uploads();
      rank_all_that_are_idle(Ownership());
    } else if (!gathering::give_way(engine, nbytes - std::min(nbytes - 1, room(engine)))) {
      break;
    }
  }
  return {};
}

// Blocks that were in use at the gathering keep torch's segments from us, even once they are freed.
void gather_what_was_busy(Engine& engine) {
  const size_t unused = budget::unused_cache(engine);
  if (unused < unused_at_last_try + budget::limit(engine) / 128) return;
  for (const BlockRef& block : gathering::loose_blocks()) {
    const BlockRef place = from_slabs(engine, block->nbytes, Filler::Move);
    if (place) departure::move_within_gpu(*block, place);
  }
  budget::release_cache(engine), budget::look_for_more_room(engine);
  unused_at_last_try = budget::unused_cache(engine);
}

std::vector<Holder*> holders_of_idle_replicas(const Ownership&) {
  std::vector<Holder*> found;
  for (const GpuBlock& block : gpu_blocks.listed) {
    if (block.replica_of && ranking::is_idle(block)) found.push_back(block.replica_of);
  }
  return found;
}

}  // namespace

BlockRef allocate_block(Engine& engine, size_t nbytes, Filler filler) {
  if (!ranking::is_on()) [[likely]] {
    if (BlockRef block = block_if_it_fits(engine, nbytes)) return block;
    if (possible_captures == 0) join_uploads();  // One that nobody will use keeps its block.
    // The cache may be to blame, or others may have given memory back.
    if (nbytes <= room(engine)) budget::release_cache(engine);
    budget::note_miss(engine);
    if (BlockRef block = gathering::loose_block(engine, nbytes)) return block;
    if (nbytes > budget::limit(engine)) return {};
    if (start_ranking(engine) && possible_captures == 0) gathering::gather(engine);
  }
  // These two look at every block and may wait, so they become ever rarer.
  const size_t count = ++requests_while_ranking, limit = budget::limit(engine);
  const bool is_due = count >= 64 && std::has_single_bit(count) && possible_captures == 0;
  if (is_due) gather_what_was_busy(engine);
  if (const size_t held = gpu_blocks.held_bytes();
      held > limit && (limit_at_last_try.exchange(limit) != limit || is_due))
    gathering::give_way(engine, held - limit);
  return from_slabs(engine, nbytes, filler);
}

BlockRef block_if_it_fits(Engine& engine, size_t nbytes) {
  if (BlockRef block = slabs::take_for_kernel(engine, nbytes)) return block;
  if (nbytes > room(engine)) return {};
  BlockRef block = gathering::loose_block(engine, nbytes);
  if (!block) budget::release_cache(engine);
  return block;
}

void note_op(Engine& engine) {
  if (!ranking::is_on()) [[likely]]
    return;
  Ownership lock;
  if (UseTimes::clock > latest_eviction + kOpsUntilRest) {
    ranking::stop(lock);
    lock.unlock();
    return static_cast<void>(slabs::release_empty_slabs());
  }
  const uint64_t mark = number_mark(lock);
  ranking::catch_up(lock, mark);
  lock.unlock();
  leave_mark(engine, mark);
}

void drop_cached_replicas(Engine& engine) {
  static uint64_t last_call = 0;
  Ownership lock;
  for (Holder* holder : holders_of_idle_replicas(lock)) {
    if (!std::exchange(holder->has_met_empty_cache, true) || holder->uses.latest() <= last_call)
      drop_replica(lock, *holder);
  }
  last_call = UseTimes::clock;
  if (gpu_blocks.evicted_bytes == 0) ranking::stop(lock);
  lock.unlock();
  slabs::release_empty_slabs();
  if (gpu_blocks.free_in_slabs > gpu_blocks.bytes && possible_captures == 0)
    gathering::scatter(engine);
}

void give_room_to_driver(Engine& engine) {
  budget::release_cache(engine);
  for (size_t lack; (lack = budget::lack(engine)) > 0; budget::release_cache(engine)) {
    if (!gathering::give_way(engine, lack) || possible_captures > 0) return;
  }
}

}  // namespace unimem::eviction
