#include "residency/departure.h"

#include "engines/engine.h"
#include "engines/native_results.h"
#include "mapping/locate.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "pool/pool.h"
#include "residency/budget.h"
#include "residency/link.h"
#include "storage/ranking.h"

namespace unimem::departure {
namespace {

// Pinned bytes, into which the copy is queued. Null if no more may be pinned.
c10::DataPtr write_back(const GpuBlock& block, c10::Device device) {
  Engine& engine = block.engine;
  if (!engine.facts().maps_host_memory || queue::is_lost(engine) || running_capture ||
      !budget::may_pin(engine, block.nbytes))
    return {};
  void* data = pool::allocate(pool::kPinned, block.nbytes);
  c10::DataPtr bytes(data, data, &pool::free, device);
  if (!locate_in_pool(engine, data)) return {};
  download_beside(block, data);
  return bytes;
}

// Its storage or its holder has one reference, and our caller the other.
bool is_left_to_us(const Ownership&, GpuBlock& block) {
  return c10::raw::intrusive_ptr::use_count(&block) == 2 && !block.given_address;
}

}  // namespace

bool may_leave(const Ownership&, const GpuBlock& block) {
  return block.rank && ranking::is_idle(block) && (block.replica_of || open_captures == 0);
}

bool evict(GpuBlock& block) {
  Ownership lock;
  if (!block.is_linked()) return true;
  if (!is_left_to_us(lock, block)) return false;
  if (Holder* holder = block.replica_of)
    return set_evicted(lock, *holder, true), drop_replica(lock, *holder), true;
  const WeakStorage owner = *block.owner;
  lock.unlock();
  const auto storage = owner.lock();
  return storage && migrate_to_host(*storage, audit::Crossing::Eviction);
}

bool move_within_gpu(GpuBlock& block, const BlockRef& to) {
  Ownership lock;
  if (!block.is_linked()) return true;
  if (!is_left_to_us(lock, block) || &block.engine != &to->engine) return false;
  if (block.replica_of) {
    block.may_be_replica = false;  // Not again, if another thread writes it meanwhile.
    lock.unlock(), move_beside(block, *to), lock.lock();
    Holder* holder = is_left_to_us(lock, block) ? block.replica_of : nullptr;
    if (holder) drop_replica(lock, *holder), set_replica(lock, *holder, to);
    return holder;
  }
  const WeakStorage owner = *block.owner;
  lock.unlock();
  const auto storage = owner.lock();
  const auto is_needed = [&](const Ownership& held) {
    return block_of(*storage) == &block && is_left_to_us(held, block);
  };
  const auto make = [&](bool) {
    return move_beside(block, *to), pointer_to(to, storage->device(), storage->device());
  };
  const auto when_done = [&](const Ownership& held) {
    to->owner = owner, to->uses = block.uses, to->may_be_replica = block.may_be_replica.load();
    to->has_been_on_host = block.has_been_on_host;
    touch(held, *to);
  };
  return storage &&
         exchange_bytes(*storage, {is_needed, Exchange::Patience::None, make, when_done});
}

bool migrate_to_host(c10::StorageImpl& storage, audit::Crossing why, Use* use) {
  const bool makes_room = why == audit::Crossing::Eviction;
  const c10::Storage whole = another_reference(storage);
  BlockRef block, given;
  bool is_queued = false;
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
    c10::DataPtr bytes = makes_room && block->nbytes == storage.nbytes()
                             ? write_back(*block, storage.device())
                             : c10::DataPtr();
    if (!(is_queued = bytes.get())) {
      bytes = allocate_on(storage.device(), storage.nbytes());
      download_now(*block, bytes.get(), storage.nbytes());
    }
    audit::note_crossing(why, storage.nbytes());
    return bytes;
  };
  const auto when_done = [&](const Ownership& lock) {
    if (given)
      gpu_blocks.away.emplace_back(whole.getWeakStorageImpl(), given),
          gpu_blocks.is_any_away = true;
    if (!block) return;
    block->owner.reset();
    unlist_if_unused(lock, *block);
    Holder& holder = ensure_holder(lock, whole, Origin::Private);
    recount(lock, *holder.buffer);
    holder.buffer->queued = {};
    if (is_queued) note_queued_use(lock, *holder.buffer, Intent::Write);
    holder.buffer->is_written_back = is_queued;
    if (makes_room) gpu_blocks.written_back_bytes += block->nbytes;
    holder.uses = block->uses;
    set_evicted(lock, holder, makes_room);
    if (!makes_room && block->may_be_replica) set_replica(lock, holder, block);
  };
  using Patience = Exchange::Patience;
  try {
    return exchange_bytes(
        storage, {is_needed, makes_room ? Patience::None : Patience::Waits, make, when_done, use});
  } catch (const c10::OutOfMemoryError& error) {
    TORCH_CHECK_WITH(
        OutOfMemoryError, !makes_room,
        "The GPU is full, and the host is too short of memory to take a tensor from it. "
        "No values are lost. Free some tensors, or use a smaller model or batch. ",
        error.msg());
    throw;
  }
}

}  // namespace unimem::departure
