#include "engines/eviction.h"

#include <c10/core/CachingDeviceAllocator.h>

#include <ranges>

#include "engines/engine.h"
#include "engines/link.h"
#include "engines/native_results.h"
#include "engines/streaming.h"
#include "pool/allocators.h"

namespace unimem::eviction {
namespace {

// The rest is for the allocator's rounding and holes, and for the libraries' workspaces.
constexpr double kUsableShare = 0.98;
// A replica above this part of the limit goes last, or the place that weights stream through would
// be as large as the largest of them.
constexpr size_t kLargeIsOneIn = 32;
constexpr size_t kEvictionsBetweenLooks = 256;

std::atomic<size_t> cap{SIZE_MAX};
std::atomic<size_t> room{0};  // What the GPU has for us, as far as we know.
std::atomic<bool> has_looked{false};
std::atomic<size_t> evictions{0};

// What the program's native tensors held of the GPU when `room` was last lowered or first set.
std::atomic<size_t> native_back_then{0};

size_t native_bytes(Engine& engine) {
  const auto stats = dynamic_cast<c10::DeviceAllocator&>(*engine.allocator())
                         .getDeviceStats(engine.device().index());
  const auto allocated = static_cast<size_t>(stats.requested_bytes[0].current);
  return allocated - std::min(allocated, gpu_blocks.bytes.load());
}

// Freed native tensors stay in torch's cache, where the driver does not count them as free.
void take_what_native_tensors_freed(Engine& engine) {
  const size_t before = native_back_then, now = before ? native_bytes(engine) : 0;
  if (now >= before) return;
  native_back_then = now;
  room += before - now;
}

bool is_idle(const GpuBlock& block) {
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
  const size_t large = limit(engine) / kLargeIsOneIn;
  Ownership lock;
  GpuBlock* victim = choose_victim(lock, incoming, large);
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

}  // namespace

BlockRef allocate_block(Engine& engine, size_t nbytes, const UseTimes& incoming) {
  std::vector<BlockRef> passed_over;
  if (gpu_blocks.bytes + nbytes > limit(engine)) {
    take_what_native_tensors_freed(engine);
    if (++evictions % kEvictionsBetweenLooks == 0) look_for_more_room(engine);
  }
  while (nbytes <= limit(engine)) {
    while (gpu_blocks.bytes + nbytes > limit(engine)) {
      if (!evict_one(engine, incoming, passed_over)) return {};
    }
    try {
      return c10::make_intrusive<GpuBlock>(engine, allocate_natively(engine, nbytes), nbytes, true);
    } catch (const c10::OutOfMemoryError&) {
      // Holes or another program are to blame. A refusal costs a wait, so it must not recur.
      const size_t before = gpu_blocks.bytes, step = std::max(nbytes / 4, before / 64);
      while (gpu_blocks.bytes + step > before && evict_one(engine, incoming, passed_over)) continue;
      const size_t freed = before - std::min(before, gpu_blocks.bytes.load());
      room = std::min(room.load(), before + nbytes - std::max<size_t>(freed, 1));
      native_back_then = native_bytes(engine);
      if (freed == 0) return {};
    }
  }
  return {};
}

bool migrate_to_host(c10::StorageImpl& storage, audit::Crossing why) {
  const bool makes_room = why == audit::Crossing::Eviction;
  const c10::Storage whole(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
  BlockRef block;
  const auto is_needed = [&](const Ownership&) { return is_on_gpu(storage); };
  const auto make = [&] {
    block = BlockRef::reclaim_copy(block_of(storage));
    TORCH_CHECK(block->open_writers == 0,
                "This tensor is in the GPU's memory and is lent, so the host cannot take its bytes "
                "now. Do this after the lend() block, or on a .cpu() of the tensor.");
    c10::DataPtr bytes = allocate_on(storage.device(), storage.nbytes());
    download_now(*block, bytes.get(), storage.nbytes());
    audit::note_crossing(why, storage.nbytes());
    return bytes;
  };
  const auto when_done = [&](const Ownership& lock) {
    block->owner.reset();
    if (block->is_linked()) block->unlink();
    Holder& holder = ensure_holder(lock, whole, Origin::Private);
    recount(lock, *holder.buffer);
    holder.uses = block->uses;
    set_evicted(lock, holder, makes_room);
    if (!makes_room && block->may_be_replica) set_replica(lock, holder, block);
  };
  using Patience = Exchange::Patience;
  return exchange_bytes(
      storage, {is_needed, makes_room ? Patience::None : Patience::Waits, make, when_done});
}

// Only memory that is free now counts, so this causes no refusal.
void look_for_more_room(Engine& engine) {
  const auto [free, total] = memory_info(engine);
  const auto margin = static_cast<size_t>((1 - kUsableShare) * total);
  if (free <= 2 * margin || gpu_blocks.bytes + free - margin <= room) return;
  room = gpu_blocks.bytes + free - margin;
  native_back_then = 0;
}

void set_cap(size_t nbytes) {
  cap = nbytes;
}

size_t limit(Engine& engine) {
  if (!has_looked) [[unlikely]] {
    room = static_cast<size_t>(kUsableShare * memory_info(engine).first);
    native_back_then = native_bytes(engine);
    has_looked = true;
  }
  return std::min(cap.load(), room.load());
}

bool is_large(Engine& engine, size_t nbytes) {
  return nbytes > limit(engine) / kLargeIsOneIn;
}

std::pair<size_t, size_t> memory_info(Engine& engine) {
  return dynamic_cast<c10::DeviceAllocator&>(*engine.allocator())
      .getMemoryInfo(engine.device().index());
}

}  // namespace unimem::eviction
