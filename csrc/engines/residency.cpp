#include "engines/residency.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "base/pending.h"
#include "engines/budget.h"
#include "engines/capture.h"
#include "engines/eviction.h"
#include "engines/link.h"
#include "engines/locate.h"
#include "engines/queue.h"
#include "engines/streaming.h"
#include "pool/allocators.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/write_hook.h"

namespace unimem::residency {
namespace {

using audit::Crossing;

// Below this, an upload costs less than the driver's calls that would let kernels read in place.
constexpr size_t kSmallestPinned = 32 * kMiB;

// See Note [Statics are made before any fork].
[[maybe_unused]] const bool hooks_are_set = [] {
  migrate_to_host = [](c10::StorageImpl& storage) {
    eviction::migrate_to_host(storage, Crossing::HostTouches);
  };
  download = [](const GpuBlock& block, void* to, size_t nbytes) {
    download_now(block, to, nbytes);
    audit::note_crossing(Crossing::CopyToHost, nbytes);
  };
  return true;
}();

c10::Storage another_reference(c10::StorageImpl& storage) {
  return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage);
}

// The storage's own block, or its replica.
GpuBlock* resident(const Ownership& lock, c10::StorageImpl& storage) {
  if (GpuBlock* block = block_of(storage)) return block;
  const Holder* holder = holder_of(lock, storage);
  return holder ? holder->replica : nullptr;
}

// So that making room for one operand does not evict the next.
void pin_resident(const Ownership& lock, const Access& access, std::span<Location> locations) {
  for (size_t i = 0; i < locations.size(); ++i) {
    locations[i].block = BlockRef::reclaim_copy(resident(lock, *access.uses[i].storage));
  }
}

// Whether we would hear of every write to the holder's bytes. It sets the hooks for that.
bool can_keep_replica(const Ownership& lock, Holder& holder, c10::StorageImpl& storage) {
  if (holder.buffer->origin == Origin::Foreign || is_exported(lock, storage)) return false;
  if (!holder.shares) return true;
  for (Holder& other : holder.buffer->holders) {
    if (&other == &holder || other.only_reads || !other.range.overlaps(holder.range)) continue;
    if (!other.storage) return false;
    c10::StorageImpl& sharer = *internals::target_of(*other.storage);
    if (is_exported(lock, sharer) || is_being_written(lock, sharer)) return false;
    if (!other.on_host()) continue;
    if (!internals::kHasMaterializers ||
        !can_watch_writes(lock, &other, &sharer, other.range.begin)) {
      return false;
    }
    watch_writes(lock, other, sharer);
  }
  return true;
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
  const bool streams = holder.is_evicted && !into && !part;
  const size_t first = part ? part->first : 0, nbytes = part ? part->last - first : impl.nbytes();
  lock.unlock();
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
  buffer.last_use = pending::queued;
  return block;
}

void move_to_gpu(Engine& engine, const Access::Use& use, Access& access, Location& location,
                 const BlockRef& into = {}) {
  c10::StorageImpl& storage = *use.storage;
  const c10::Storage whole = another_reference(storage);
  const bool overwrites = use.intent == Intent::Overwrite;
  UseTimes uses;
  const auto is_needed = [&](const Ownership& lock) {
    if (is_on_gpu(storage) || !storage.data() || storage.nbytes() == 0) return false;
    const Holder* holder = holder_of(lock, storage);
    if (holder) uses = holder->uses;
    lock.drop_later(std::exchange(location.block, BlockRef::reclaim_copy(resident(lock, storage))));
    return can_relocate(lock, storage) && !(holder && holder->only_reads);
  };
  const auto make = [&] {
    if (!location.block || (into && into != location.block)) {
      location.block = overwrites ? eviction::allocate_block(engine, storage.nbytes(), uses)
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
  exchange_bytes(storage, {is_needed, Exchange::Patience::Waits, make, when_done,
                           overwrites ? &access : nullptr});
}

// Whether a kernel that uses few of the bytes reads them on the host. A lookup in bytes whose
// replica `lasts` does so until an upload would have been cheaper.
bool reads_in_place(Engine& engine, c10::StorageImpl& storage, Holder& holder, Location& location,
                    bool lasts) {
  const size_t nbytes = storage.nbytes();
  Ownership lock;
  const size_t uploaded = lasts ? nbytes : location.last - location.first;
  const bool is_worth_pinning = uploaded >= kSmallestPinned && 2 * nbytes >= holder.buffer->size;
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
  const bool lasts = can_keep_replica(lock, holder, storage) && !is_being_written(lock, storage);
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

c10::Storage wrap(Engine& engine, const c10::Storage& native, c10::Device device) {
  const auto drop = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::DataPtr held(const_cast<void*>(native.data()), new c10::Storage(native), drop,
                    native.device());
  auto block =
      c10::make_intrusive<GpuBlock>(engine, std::move(held), native.nbytes(), !is_on_gpu(native));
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

void move_written(Engine& engine, Access& access, std::span<Location> locations) {
  bool has_pinned = false;
  for (size_t i = 0; i < locations.size(); ++i) {
    const Access::Use& use = access.uses[i];
    if (use.intent == Intent::Read || is_on_gpu(*use.storage)) continue;
    if (!std::exchange(has_pinned, true)) pin_resident(Ownership(), access, locations);
    move_to_gpu(engine, use, access, locations[i]);
  }
}

void move_for_good(Engine& engine, c10::StorageImpl& storage, const BlockRef& into) {
  if (is_on_gpu(storage)) migrate_to_host(storage);
  Access access;
  Location location;
  move_to_gpu(engine, {&storage, Intent::Write}, access, location, into);
}

void find_blocks(Engine& engine, const Access& access, std::span<Location> locations) {
  Ownership lock;
  ++UseTimes::clock;
  for (size_t i = 0; i < locations.size(); ++i) {
    c10::StorageImpl& storage = *access.uses[i].storage;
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
    const auto& [storage, intent, alias] = access.uses[i];
    if (locations[i].block || !storage->data() || storage->nbytes() == 0) continue;
    if (intent == Intent::Read) replicate(engine, *storage, locations[i]);
  }
}

void empty_cache() {
  if (Engine* engine = queue::chosen_engine(); engine && engine->has_own_memory()) {
    streaming::give_up_place();
    budget::release_cache(*engine);
    budget::look_for_more_room(*engine);
  }
}

}  // namespace unimem::residency
