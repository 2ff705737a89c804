#include "residency/residency.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>

#include "base/pending.h"
#include "engines/native_results.h"
#include "mapping/locate.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "pool/pages.h"
#include "residency/budget.h"
#include "residency/capture.h"
#include "residency/eviction.h"
#include "residency/link.h"
#include "residency/streaming.h"
#include "storage/exposure.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/write_hook.h"

namespace unimem::residency {
namespace {

using audit::Crossing;

// Below this, an upload costs less than the driver's calls that would let kernels read in place.
constexpr size_t kSmallestPinned = 32 * kMiB;

// See Note [Statics are made before any fork].
[[maybe_unused]] const auto hook = migrate_to_host = [](c10::StorageImpl& storage, Use* use) {
  eviction::migrate_to_host(storage, Crossing::HostTouches, use);
};

// The storage's own block, or its replica.
GpuBlock* resident(const Ownership& lock, c10::StorageImpl& storage) {
  if (GpuBlock* block = block_of(storage)) return block;
  const Holder* holder = holder_of(lock, storage);
  return holder ? holder->replica : nullptr;
}

// So that making room for one operand does not evict the next.
void pin_resident(const Ownership& lock, const Uses& uses, std::span<Location> locations) {
  for (size_t i = 0; i < locations.size(); ++i) {
    locations[i].block = BlockRef::reclaim_copy(resident(lock, *uses.list[i].storage));
  }
}

// A block with the values of a storage that is on the host, or of the `part` that an op uses. Null
// if there is no room.
BlockRef uploaded(Engine& engine, const c10::Storage& storage, Crossing why, BlockRef into = {},
                  const Location* part = nullptr) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  Ownership lock;
  Holder& holder =
      ensure_holder(lock, storage, is_torchs_own(impl) ? Origin::Private : Origin::Foreign);
  Buffer& buffer = *holder.buffer;
  recount(lock, buffer);
  const UseTimes uses = holder.uses;
  const uint64_t written_until = buffer.queued.written_until;
  const bool streams = holder.is_evicted && !into && !part;
  const size_t first = part ? part->first : 0, nbytes = part ? part->last - first : impl.nbytes();
  lock.unlock();
  // The driver reads pageable memory at once, and such a GPU's kernels write it in place.
  if (engine.mapper().rules().sees_all_memory) pending::wait_for(written_until);
  const BlockRef block = into      ? into
                         : streams ? streaming::upload_again(engine, impl, holder)
                                   : eviction::allocate_block(engine, nbytes, uses);
  if (!block) return {};
  if (buffer.file && engine.mapper().rules().sees_all_memory && !pin(engine, impl)) {
    buffer.file->leave_file("mapped file that the host may write, and a GPU reads");
  }
  if (!streams) {
    upload(static_cast<const char*>(impl.data()) + first, *block, nbytes);
    audit::note_crossing(why, nbytes);
  }
  lock.lock();
  buffer.mapped = true;  // See Note [Freed bytes may still be in use].
  note_queued_use(lock, buffer, Intent::Read);
  return block;
}

void move_to_gpu(Engine& engine, Use& use, Location& location, const BlockRef& into = {}) {
  c10::StorageImpl& storage = *use.storage;
  const c10::Storage whole = another_reference(storage);
  UseTimes uses;
  const auto is_needed = [&](const Ownership& lock) {
    if (is_on_gpu(storage) || !storage.data() || storage.nbytes() == 0) return false;
    const Holder* holder = holder_of(lock, storage);
    if (holder) uses = holder->uses;
    lock.drop_later(std::exchange(location.block, BlockRef::reclaim_copy(resident(lock, storage))));
    return can_relocate(lock, storage) && !(holder && holder->only_reads);
  };
  const auto make = [&](bool keeps_values) {
    if (!location.block || (into && into != location.block)) {
      location.block = !keeps_values ? eviction::allocate_block(engine, storage.nbytes(), uses)
                                     : uploaded(engine, whole, Crossing::FirstUpload, into);
    }
    return location.block ? pointer_to(location.block, storage.device(), storage.device())
                          : c10::DataPtr();
  };
  const auto when_done = [&](const Ownership& lock) {
    internals::set_materializer(storage, nullptr);
    location.block->owner = whole.getWeakStorageImpl();
    location.block->uses = uses;
    touch(lock, *location.block);
  };
  exchange_bytes(storage, {is_needed, Exchange::Patience::Waits, make, when_done, &use});
}

// Whether a kernel that uses few of the bytes reads them on the host. A lookup in bytes whose
// replica `lasts` does so until an upload would have been cheaper.
bool reads_in_place(Engine& engine, c10::StorageImpl& storage, Holder& holder, Location& location,
                    bool lasts) {
  const size_t nbytes = storage.nbytes();
  Ownership lock;
  if (holder.given_address) return true;
  const size_t uploaded = lasts ? nbytes : location.last - location.first;
  const bool is_worth_pinning =
      uploaded >= kSmallestPinned && 2 * nbytes >= holder.buffer->range.size();
  if (!is_worth_pinning && !engine.mapper().rules().sees_all_memory) return false;
  if (!lasts) {
    if (2 * (location.looked_up ? location.looked_up : location.used) >= uploaded) return false;
  } else if (location.looked_up == 0) {
    return false;
  } else if ((holder.looked_up += location.looked_up) >= nbytes) {
    return holder.looked_up = 0, false;
  }
  lock.unlock();
  // A large one that cannot be reached where it is, is worth a new place in the host's memory.
  return locate(engine, storage, location.alignment) ||
         (lasts && engine.facts().maps_host_memory && nbytes > budget::largest_to_stream(engine));
}

void replicate(Engine& engine, c10::StorageImpl& storage, Location& location) {
  const c10::Storage whole = another_reference(storage);
  Ownership lock;
  Holder& holder =
      ensure_holder(lock, whole, is_torchs_own(storage) ? Origin::Private : Origin::Foreign);
  recount(lock, *holder.buffer);
  if (holder.uses.latest != UseTimes::clock) holder.uses.add_now();
  const uint64_t writes = holder.buffer->writes;
  const Exposure exposure = watch_sharers(lock, storage);
  const bool lasts = !exposure.host_writes && !exposure.others_write;
  location.was_evicted = holder.is_evicted;
  lock.unlock();
  location.bound_part(storage.nbytes());
  if (reads_in_place(engine, storage, holder, location, lasts)) return;
  // Bytes that are uploaded at every op are uploaded only where that op uses them.
  const size_t part = location.last - location.first;
  const bool is_a_part = !lasts && part < storage.nbytes();
  location.block = uploaded(engine, whole, lasts ? Crossing::FirstUpload : Crossing::UploadOfShared,
                            /*into=*/{}, is_a_part ? &location : nullptr);
  location.is_a_part = is_a_part && location.block;
  location.is_uploading = true;
  if (!location.block) return audit::note_crossing(Crossing::NoRoom, storage.nbytes());
  lock.lock();
  if (lasts && !holder.replica && holder.buffer->writes == writes) {
    set_replica(lock, holder, location.block);
  }
}

}  // namespace

c10::DataPtr allocate(Engine& engine, size_t nbytes, c10::Device device, c10::Device tag) {
  BlockRef block = eviction::allocate_block(engine, nbytes);
  if (!block) audit::note_crossing(Crossing::NoRoom, nbytes);
  return block ? pointer_to(std::move(block), device, tag) : c10::DataPtr();
}

c10::DataPtr allocate_result(c10::Device device, size_t nbytes) {
  Engine* engine = nbytes > 0 ? queue::active_engine(device.index()) : nullptr;
  if (Capture* capture = Capture::current(); capture && nbytes > 0) {
    return capture->allocate(nbytes, device, device);
  }
  c10::DataPtr bytes = is_on(engine) ? allocate(*engine, nbytes, device, device) : c10::DataPtr();
  flags::note_use();
  return bytes ? std::move(bytes) : allocate_on(device, nbytes);
}

c10::Storage wrap(Engine& engine, const c10::Storage& native, c10::Device device, bool is_ours) {
  const auto drop = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::DataPtr held(const_cast<void*>(native.data()), new c10::Storage(native), drop,
                    native.device());
  auto block = c10::make_intrusive<GpuBlock>(engine, std::move(held), native.nbytes(),
                                             is_ours && !is_on_gpu(native));
  block->may_be_replica = false;
  block->wrapped = static_cast<const c10::Storage*>(block->native.get_context());
  block->is_in_graphs_pool =
      is_on_gpu(native) && block_of(*native.unsafeGetStorageImpl())->is_in_graphs_pool;
  const c10::Storage wrapped(c10::Storage::use_byte_size_t(), native.nbytes(),
                             pointer_to(std::move(block), device, device), allocator_for(device),
                             /*resizable=*/true);
  note_owner(wrapped);
  return wrapped;
}

void move_written(Engine& engine, Uses& uses, std::span<Location> locations) {
  bool has_pinned = false;
  for (size_t i = 0; i < locations.size(); ++i) {
    Use& use = uses.list[i];
    if (use.intent == Intent::Read || is_on_gpu(*use.storage)) continue;
    if (!std::exchange(has_pinned, true)) pin_resident(Ownership(), uses, locations);
    move_to_gpu(engine, use, locations[i]);
  }
}

void move_for_good(Engine& engine, c10::StorageImpl& storage, const BlockRef& into) {
  if (is_on_gpu(storage)) migrate_to_host(storage, /*use=*/nullptr);
  Use use{&storage, Intent::Write};
  Location location;
  move_to_gpu(engine, use, location, into);
}

void return_to_given_addresses() {
  if (!gpu_blocks.is_any_away.load(std::memory_order_relaxed) || queue::is_forked_from_gpu())
      [[likely]]
    return;
  Ownership lock;
  auto away = std::exchange(gpu_blocks.away, {});
  lock.unlock();
  const auto put_back = c10::make_scope_exit([&] {
    const Ownership held;
    gpu_blocks.away.insert(gpu_blocks.away.end(), away.begin(), away.end());
    gpu_blocks.is_any_away = !gpu_blocks.away.empty();
  });
  std::erase_if(away, [](const auto& entry) {
    const auto& [owner, block] = entry;
    const auto storage = owner.lock();
    if (!storage || storage->nbytes() != block->nbytes || queue::is_lost(block->engine))
      return true;
    if (block_of(*storage) != block.get()) move_for_good(block->engine, *storage, block);
    return is_on_gpu(*storage);
  });
}

void find_blocks(Engine& engine, const Uses& uses, std::span<Location> locations) {
  Ownership lock;
  ++UseTimes::clock;
  for (size_t i = 0; i < locations.size(); ++i) {
    c10::StorageImpl& storage = *uses.list[i].storage;
    if (locations[i].block) lock.drop_later(std::move(locations[i].block));
    locations[i].is_a_part = false;
    // Under placement="host", a replica stays unused.
    GpuBlock* block = is_on(&engine) ? resident(lock, storage) : block_of(storage);
    if (!block) continue;
    locations[i].block = BlockRef::reclaim_copy(block);
    (block->replica_of ? block->replica_of->uses : block->uses).add_now();
    if (block->is_linked()) touch(lock, *block);
  }
  lock.unlock();
  for (size_t i = 0; is_on(&engine) && i < locations.size(); ++i) {
    c10::StorageImpl* storage = uses.list[i].storage;
    if (locations[i].block || !storage->data() || storage->nbytes() == 0) continue;
    if (uses.list[i].intent == Intent::Read) replicate(engine, *storage, locations[i]);
  }
}

void empty_cache() {
  if (Engine* engine = queue::chosen_engine(); engine && engine->has_own_memory()) {
    streaming::give_up_place();
    if (!NativeResults::current()) eviction::drop_cached_replicas();  // Compiled code calls it too.
    budget::release_cache(*engine);
    budget::look_for_more_room(*engine);
  }
}

}  // namespace unimem::residency
