#include "residency/gathering.h"

#include <c10/util/ScopeExit.h>

#include "engines/engine.h"
#include "engines/native_results.h"
#include "residency/budget.h"
#include "residency/departure.h"
#include "residency/link.h"
#include "residency/slabs.h"
#include "storage/ranking.h"

namespace unimem::gathering {
namespace {

using budget::room;

// Of the limit. Memory goes back to others a slab at a time.
constexpr size_t kSlabIsOneIn = 8, kSlabForSmallIsOneIn = 512;

bool try_slab(Engine& engine, size_t nbytes, size_t only_below = 0) {
  c10::DataPtr bytes = budget::try_allocate(engine, nbytes);
  return bytes && (slabs::add_slab(engine, std::move(bytes), nbytes, only_below), true);
}

}  // namespace

BlockRef loose_block(Engine& engine, size_t nbytes) {
  c10::DataPtr bytes =
      nbytes <= room(engine) ? budget::try_allocate(engine, nbytes) : c10::DataPtr();
  return bytes ? c10::make_intrusive<GpuBlock>(engine, std::move(bytes), nbytes, true) : BlockRef();
}

bool add_slab(Engine& engine, size_t least) {
  least = slabs::padded(least);
  const size_t usual = std::max<size_t>(budget::limit(engine) / kSlabIsOneIn / least, 2) * least;
  while (room(engine) >= least) {
    const size_t wanted = room(engine) < 2 * usual ? room(engine) : usual;
    const size_t nbytes =
        budget::room_for_slab(engine, wanted) / slabs::kAlignment * slabs::kAlignment;
    if (nbytes < least) break;
    if (try_slab(engine, nbytes)) return true;
    budget::release_cache(engine);
    budget::lower_limit(engine, gpu_blocks.held_bytes() + nbytes / 2);
  }
  return false;
}

std::vector<BlockRef> loose_blocks() {
  std::vector<BlockRef> found;
  const Ownership lock;
  rank_all_that_are_idle(lock);
  for (GpuBlock& block : gpu_blocks.listed) {
    if (!block.is_in_slab && block.is_counted && departure::may_leave(lock, block))
      found.push_back(BlockRef::reclaim_copy(&block));
  }
  std::ranges::stable_sort(found, {}, [](const BlockRef& one) { return ranking::distance(*one); });
  return found;
}

void gather(Engine& engine) {
  std::vector<BlockRef> loose = loose_blocks();
  const auto evict_for = [&](size_t nbytes) {
    for (; room(engine) < nbytes && !loose.empty(); loose.pop_back())
      departure::evict(*loose.back());
  };
  const size_t limit = budget::limit(engine),
               for_small = slabs::padded(limit / kSlabForSmallIsOneIn);
  evict_for(limit / kSlabIsOneIn);
  if (!loose.empty() && for_small <= room(engine) &&
      budget::room_for_slab(engine, for_small) == for_small)
    try_slab(engine, for_small, /*only_below=*/limit / ranking::kSmallIsOneIn);
  // In this order they leave whole segments empty, for the next slab.
  std::ranges::sort(loose, {}, [](const BlockRef& block) { return block->address(); });
  while (!loose.empty()) {
    const size_t nbytes = loose.back()->nbytes, least = std::max(nbytes, limit / kSlabIsOneIn);
    if (BlockRef place = slabs::take_for_copy(engine, nbytes)) {
      departure::move_within_gpu(*loose.back(), place);
      loose.pop_back();
    } else if (!add_slab(engine, least)) {
      evict_for(std::max(least, room(engine) + 1));
    }
  }
  budget::release_cache(engine), budget::look_for_more_room(engine);
}

void scatter(Engine& engine) {
  std::vector<BlockRef> blocks;
  Ownership lock;
  ranking::stop(lock);
  for (GpuBlock& block : gpu_blocks.listed) {
    if (block.is_in_slab && ranking::is_idle(block))
      blocks.push_back(BlockRef::reclaim_copy(&block));
  }
  lock.unlock();
  std::ranges::sort(blocks, {}, [](const BlockRef& block) { return block->address(); });
  for (; !blocks.empty(); blocks.pop_back()) {
    const size_t nbytes = blocks.back()->nbytes;
    BlockRef place = loose_block(engine, nbytes);
    if (!place && slabs::release_empty_slabs())
      budget::release_cache(engine), place = loose_block(engine, nbytes);
    // Until a slab has gone back there may be no room, so the first one's blocks are evicted.
    try {
      place ? departure::move_within_gpu(*blocks.back(), place) : departure::evict(*blocks.back());
    } catch (const c10::OutOfMemoryError&) {
      blocks.clear();  // The host is short too, and programs call empty_cache() just then.
      break;
    }
  }
  slabs::release_empty_slabs();
}

bool give_way(Engine& engine, size_t nbytes) {
  const size_t before = gpu_blocks.held_bytes(), limit = budget::limit(engine);
  const auto is_enough = [&] { return gpu_blocks.held_bytes() + nbytes <= before; };
  if (slabs::release_empty_slabs(), is_enough()) return true;
  const bool was_at_rest = ranking::start(Ownership(), limit);
  const auto rest = c10::make_scope_exit([&] {
    if (was_at_rest) ranking::stop(Ownership());
  });
  for (auto loose = loose_blocks(); !loose.empty() && !is_enough(); loose.pop_back())
    departure::evict(*loose.back());
  // Pinned there, a block that has turned out to be in use keeps its slab from being chosen again.
  for (std::vector<BlockRef> passed_over; !is_enough(); slabs::release_empty_slabs()) {
    Ownership lock;
    const auto price = [&](const GpuBlock& block) {
      return departure::may_leave(lock, block)
                 ? slabs::Removal{block.nbytes / ranking::distance(block)}
                 : slabs::Removal();
    };
    const std::vector<BlockRef> blocks = slabs::claim(lock, slabs::cheapest_slab(lock, price));
    lock.unlock();
    if (blocks.empty()) break;
    for (const BlockRef& block : blocks) {
      if (!departure::evict(*block)) passed_over.push_back(block);
    }
  }
  return gpu_blocks.held_bytes() < before;
}

}  // namespace unimem::gathering
