#include "residency/residency.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/ScopeExit.h>

#include "base/pending.h"
#include "engines/native_results.h"
#include "mapping/locate.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "pool/pages.h"
#include "pool/pool.h"
#include "residency/budget.h"
#include "residency/capture.h"
#include "residency/departure.h"
#include "residency/eviction.h"
#include "residency/link.h"
#include "storage/exposure.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/ranking.h"
#include "storage/write_hook.h"

namespace unimem::residency {
namespace {

using audit::Crossing;

// Below this, an upload costs less than the driver's calls that would let kernels read in place.
constexpr size_t kSmallestPinned = 32 * kMiB;

// See Note [Statics are made before any fork].
[[maybe_unused]] const auto hook = migrate_to_host = [](c10::StorageImpl& storage, Use* use) {
  departure::migrate_to_host(storage, Crossing::HostTouches, use);
};

bool may_pin(Engine& engine, const Buffer& buffer) {
  Ownership lock;
  const bool is_pinned = buffer.mappings.find(&engine) || buffer.heap == pool::kPinned;
  lock.unlock();
  return is_pinned || budget::may_pin(engine, buffer.range.size());
}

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

// It comes once the program has been round its loop, so that an optimizer's state is in the figure.
void say_once(Engine& engine) {
  using c10::CachingAllocator::format_size;
  static std::atomic<bool> has_said{false};
  const size_t limit = budget::limit(engine),
               peak = has_said ? 0 : budget::wanted_bytes(/*at_peak=*/true);
  if (peak <= limit || has_said.exchange(true)) return;
  TORCH_WARN(
      "About ", format_size(peak - limit),
      " of this program's tensors do not fit: they take up to ", format_size(peak),
      ", and unimem has ", format_size(limit),
      " on the GPU. So some cross the link at each step. Results are the same, but steps are "
      "slower. A model, dtype or batch that is smaller by that much avoids it.");
}

// Pinned pages cross several times faster, and only they cross while the host goes on.
bool pin_pages(Engine& engine, c10::StorageImpl& storage, const Buffer& buffer) {
  if (engine.mapper().rules().sees_all_memory) return true;
  if (!engine.facts().maps_host_memory || 2 * storage.nbytes() < buffer.range.size() ||
      !may_pin(engine, buffer)) {
    return false;
  }
  if (buffer.file && !buffer.file->prepare_for_driver(/*pins=*/true))
    buffer.file->leave_file("streamed weights leave their file, to be pinned");
  return pin(engine, storage);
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
  const unsigned uploads = ++holder.uses.uploads;
  const uint64_t written_until = buffer.queued.written_until;
  const bool streams = holder.is_evicted && !into && !part;
  const bool is_settled = buffer.is_written_back || written_until <= pending::finished;
  const size_t first = part ? part->first : 0, nbytes = part ? part->last - first : impl.nbytes();
  lock.unlock();
  // The driver reads pageable memory at once, and such a GPU's kernels write it in place.
  if (engine.mapper().rules().sees_all_memory && !is_settled) pending::wait_for(written_until);
  const BlockRef block =
      into ? into : eviction::allocate_block(engine, nbytes, eviction::Filler::Upload);
  if (!block) return {};
  if (buffer.file && engine.mapper().rules().sees_all_memory && !pin(engine, impl)) {
    buffer.file->leave_file("mapped file that the host may write, and a GPU reads");
  }
  // A part of what would not stay, such as an expert's weights, comes again and again too.
  const bool recurs = streams || (part && why == Crossing::UploadAgain);
  if (recurs && uploads >= 3) say_once(engine);
  const bool overlaps = recurs && pin_pages(engine, impl, buffer) && is_settled;
  (overlaps ? upload_beside : upload)(static_cast<const char*>(impl.data()) + first, *block,
                                      nbytes);
  audit::note_crossing(streams ? Crossing::UploadAgain : why, nbytes);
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
      location.block = !keeps_values ? eviction::allocate_block(engine, storage.nbytes())
                                     : uploaded(engine, whole, Crossing::FirstUpload, into);
    }
    return location.block ? pointer_to(location.block, storage.device(), storage.device())
                          : c10::DataPtr();
  };
  const auto when_done = [&](const Ownership& lock) {
    internals::set_materializer(storage, nullptr);
    location.block->owner = whole.getWeakStorageImpl();
    location.block->uses = uses;
    ++location.block->uses.uploads;
    location.block->has_been_on_host = true;
    touch(lock, *location.block);
  };
  exchange_bytes(storage, {is_needed, Exchange::Patience::Waits, make, when_done, &use});
}

// Whether a kernel that uses few of the bytes reads them on the host. A lookup in a table whose
// replica would stay does so until an upload would have been cheaper.
bool reads_in_place(Engine& engine, c10::StorageImpl& storage, Holder& holder, Location& location,
                    bool lasts, bool would_stay) {
  const size_t nbytes = storage.nbytes();
  const bool is_coherent = engine.mapper().rules().sees_all_memory;
  const size_t uploaded = would_stay ? nbytes : location.last - location.first;
  const bool is_worth_pinning =
      uploaded >= kSmallestPinned && 2 * nbytes >= holder.buffer->range.size();
  Ownership lock;
  if (holder.given_address) return true;
  if (!is_worth_pinning && !is_coherent) return false;
  if (!would_stay) {
    if (2 * location.bytes_touched() >= uploaded) return false;
  } else if (location.looked_up == 0) {
    return false;
  } else if ((holder.looked_up += location.looked_up) >= nbytes) {
    return holder.looked_up = 0, false;
  }
  lock.unlock();
  if (!is_coherent && !may_pin(engine, *holder.buffer)) return false;
  // A large one that cannot be reached where it is, is worth a new place in the host's memory.
  return locate(engine, storage, location.alignment) ||
         (lasts && engine.facts().maps_host_memory &&
          (!would_stay || nbytes > budget::limit(engine) / 32));
}

void replicate(Engine& engine, c10::StorageImpl& storage, Location& location) {
  const c10::Storage whole = another_reference(storage);
  location.bound_part(storage.nbytes());
  Ownership lock;
  Holder& holder =
      ensure_holder(lock, whole, is_torchs_own(storage) ? Origin::Private : Origin::Foreign);
  recount(lock, *holder.buffer);
  const bool is_sparse = location.uses_little_of(storage.nbytes());
  if (!is_sparse) holder.uses.add_now();
  const uint64_t writes = holder.buffer->writes;
  const Exposure exposure = watch_sharers(lock, storage);
  const bool lasts = !exposure.host_writes && !exposure.others_write;
  location.was_evicted = holder.is_evicted;
  lock.unlock();
  const bool would_stay = lasts && (!is_sparse || budget::does_all_fit(engine));
  if (reads_in_place(engine, storage, holder, location, lasts, would_stay)) return;
  // Bytes that are uploaded at every op are uploaded only where that op uses them.
  const size_t part = location.last - location.first;
  const bool is_a_part =
      !would_stay && part < storage.nbytes() && (!lasts || 2 * part < storage.nbytes());
  const Crossing why = !lasts      ? Crossing::UploadOfShared
                       : is_a_part ? Crossing::UploadAgain
                                   : Crossing::FirstUpload;
  location.block = uploaded(engine, whole, why, /*into=*/{}, is_a_part ? &location : nullptr);
  location.is_a_part = is_a_part && location.block;
  location.is_uploading = true;
  if (!location.block) return;
  lock.lock();
  if (lasts && !is_a_part && !holder.replica && holder.buffer->writes == writes)
    set_replica(lock, holder, location.block);
}

}  // namespace

c10::DataPtr allocate(Engine& engine, size_t nbytes, c10::Device device, c10::Device tag) {
  BlockRef block = eviction::allocate_block(engine, nbytes);
  if (!block) audit::note_crossing(Crossing::InPlace, nbytes);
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
    // A table of which little is read is no part of the loop that the GPU's room is for.
    if (!locations[i].uses_little_of(block->nbytes) || !block->replica_of)
      (block->replica_of ? block->replica_of->uses : block->uses).add_now();
    if (block->is_linked()) touch(lock, *block);
  }
  lock.unlock();
  for (size_t i = 0; is_on(&engine) && i < locations.size(); ++i) {
    c10::StorageImpl* storage = uses.list[i].storage;
    if (locations[i].block || !storage->data() || storage->nbytes() == 0) continue;
    if (uses.list[i].intent == Intent::Read) replicate(engine, *storage, locations[i]);
  }
  eviction::note_op(engine);
}

bool is_writing_back() {
  const Ownership lock;
  return ranking::is_writing_back() && gpu_blocks.evicted_bytes > 0;
}

void empty_cache() {
  if (Engine* engine = queue::chosen_engine(); engine && engine->has_own_memory()) {
    if (!NativeResults::current())
      eviction::drop_cached_replicas(*engine);  // Compiled code calls it too.
    budget::release_cache(*engine);
    budget::look_for_more_room(*engine);
  }
}

}  // namespace unimem::residency
