#include "residency/eviction.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <ranges>

#include "engines/engine.h"
#include "engines/native_results.h"
#include "pool/allocators.h"
#include "residency/budget.h"
#include "residency/link.h"
#include "residency/streaming.h"

namespace unimem::eviction {
namespace {

bool is_idle(const GpuBlock& block) {
  if (block.given_address) return false;
  if (block.wrapped && block.is_counted) return false;  // Its bytes would stay in a graph's pool.
  return c10::raw::intrusive_ptr::use_count(const_cast<GpuBlock*>(&block)) == 1;
}

const UseTimes& uses_of(const GpuBlock& block) {
  return block.replica_of ? block.replica_of->uses : block.uses;
}

GpuBlock* choose_victim(const Ownership&, const UseTimes& incoming, size_t large) {
  GpuBlock* oldest = nullptr;
  for (GpuBlock& block : gpu_blocks.by_use) {
    if (!is_idle(block)) continue;
    oldest = &block;
    break;
  }
  if (!oldest || uses_of(*oldest).latest < incoming.before_that) return oldest;
  GpuBlock* newest = nullptr;
  for (const auto& [number, replica] : std::views::reverse(gpu_blocks.replicas)) {
    if (!is_idle(*replica)) continue;
    if (replica->nbytes <= large) return replica;
    if (!newest) newest = replica;
  }
  return newest ? newest : oldest;
}

// False if every block is in use. One that turns out to be is pinned in `passed_over`.
bool evict_one(Engine& engine, const UseTimes& incoming, std::vector<BlockRef>& passed_over) {
  const size_t large = budget::largest_to_stream(engine);
  Ownership lock;
  // A result has no past, so it goes by that of the weight which came in last.
  static UseTimes latest_incoming;
  if (incoming.latest != 0) latest_incoming = incoming;
  GpuBlock* victim = choose_victim(lock, latest_incoming, large);
  if (!victim) return lock.unlock(), streaming::give_up_place();
  if (Holder* holder = victim->replica_of) {
    set_evicted(lock, *holder, true);
    drop_replica(lock, *holder);
    return true;
  }
  BlockRef block = BlockRef::reclaim_copy(victim);
  const WeakStorage owner = *victim->owner;
  lock.unlock();
  const auto storage = owner.lock();
  if (!storage || !migrate_to_host(*storage, audit::Crossing::Eviction)) {
    passed_over.push_back(std::move(block));
  }
  return true;
}

// The newest first.
std::vector<Holder*> holders_of_idle_replicas(const Ownership&) {
  std::vector<Holder*> found;
  for (const auto& [number, replica] : std::views::reverse(gpu_blocks.replicas)) {
    if (is_idle(*replica)) found.push_back(replica->replica_of);
  }
  return found;
}

// Returns how many bytes have left, which may be fewer.
size_t evict(Engine& engine, size_t nbytes, const UseTimes& incoming,
             std::vector<BlockRef>& passed_over) {
  const size_t before = gpu_blocks.bytes;
  while (gpu_blocks.bytes + nbytes > before && evict_one(engine, incoming, passed_over)) continue;
  return before - std::min(before, gpu_blocks.bytes.load());
}

BlockRef try_block(Engine& engine, size_t nbytes) {
  c10::DataPtr bytes = budget::try_allocate(engine, nbytes);
  if (bytes) return c10::make_intrusive<GpuBlock>(engine, std::move(bytes), nbytes, true);
  return budget::release_cache(engine), BlockRef();
}

}  // namespace

BlockRef allocate_block(Engine& engine, size_t nbytes, const UseTimes& incoming) {
  using budget::limit;
  std::vector<BlockRef> passed_over;
  if (gpu_blocks.bytes + nbytes > limit(engine)) budget::note_miss(engine);
  for (bool has_been_refused = false; nbytes <= limit(engine); has_been_refused = true) {
    while (gpu_blocks.bytes + nbytes > limit(engine)) {
      if (!evict_one(engine, incoming, passed_over)) return {};
    }
    if (BlockRef block = try_block(engine, nbytes)) return block;
    // A refusal costs a wait, so it must not recur. Far below the limit, the cache was to blame.
    const size_t before = gpu_blocks.bytes, step = (before + nbytes) / 256 + 1;
    if (!has_been_refused && before + nbytes + 16 * step < limit(engine)) continue;
    const size_t cut = step + budget::lack(engine);
    budget::lower_limit(engine, before + nbytes - std::min(cut, before + nbytes));
  }
  return {};
}

BlockRef block_if_it_fits(Engine& engine, size_t nbytes) {
  return gpu_blocks.bytes + nbytes <= budget::limit(engine) ? try_block(engine, nbytes)
                                                            : BlockRef();
}

bool drop_replicas_for_others(size_t nbytes) {
  const Ownership lock;
  size_t dropped = 0;
  for (Holder* holder : holders_of_idle_replicas(lock)) {
    if (dropped >= nbytes) break;
    dropped += holder->replica->nbytes;
    set_evicted(lock, *holder, true);
    drop_replica(lock, *holder);
  }
  return dropped > 0;
}

void drop_cached_replicas() {
  static uint64_t last_call = 0;
  const Ownership lock;
  for (Holder* holder : holders_of_idle_replicas(lock)) {
    if (!std::exchange(holder->has_met_empty_cache, true) || holder->uses.latest <= last_call)
      drop_replica(lock, *holder);
  }
  last_call = UseTimes::clock;
}

void give_room_to_driver(Engine& engine) {
  std::vector<BlockRef> passed_over;
  budget::release_cache(engine);
  for (size_t lack; (lack = budget::lack(engine)) > 0; budget::release_cache(engine)) {
    if (evict(engine, lack, /*incoming=*/{}, passed_over) == 0 || possible_captures > 0) return;
    budget::lower_limit(engine, gpu_blocks.bytes);
  }
}

bool migrate_to_host(c10::StorageImpl& storage, audit::Crossing why, Use* use) {
  const bool makes_room = why == audit::Crossing::Eviction;
  const c10::Storage whole = another_reference(storage);
  BlockRef block, given;
  const auto is_needed = [&](const Ownership& lock) {
    if (!is_on_gpu(storage)) return false;
    if (has_given_address(lock, storage)) given = BlockRef::reclaim_copy(block_of(storage));
    return !(given && makes_room);
  };
  const auto make = [&](bool keeps_values) {
    TORCH_CHECK(
        !own_uses(Ownership(), storage).has(kBlock | kCollective),
        "This tensor is in the GPU's memory and is lent, so the host cannot take its bytes "
        "now. Do this after the lend() block or the batch of collectives, or on a .cpu() of "
        "the tensor.");
    if (!keeps_values) return allocate_on(storage.device(), storage.nbytes());
    block = BlockRef::reclaim_copy(block_of(storage));
    c10::DataPtr bytes = allocate_on(storage.device(), storage.nbytes());
    download_now(*block, bytes.get(), storage.nbytes());
    audit::note_crossing(why, storage.nbytes());
    return bytes;
  };
  const auto when_done = [&](const Ownership& lock) {
    if (given)
      gpu_blocks.away.emplace_back(whole.getWeakStorageImpl(), given),
          gpu_blocks.is_any_away = true;
    if (!block) return;
    block->owner.reset();
    if (block->is_linked()) block->unlink();
    Holder& holder = ensure_holder(lock, whole, Origin::Private);
    recount(lock, *holder.buffer);
    holder.buffer->queued = {};  // The download has waited.
    holder.uses = block->uses;
    set_evicted(lock, holder, makes_room);
    if (!makes_room && block->may_be_replica) set_replica(lock, holder, block);
  };
  using Patience = Exchange::Patience;
  return exchange_bytes(
      storage, {is_needed, makes_room ? Patience::None : Patience::Waits, make, when_done, use});
}

}  // namespace unimem::eviction
