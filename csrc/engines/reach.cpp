#include "engines/reach.h"

#include "base/audit.h"
#include "base/pending.h"
#include "engines/capture.h"
#include "engines/engine.h"
#include "engines/link.h"
#include "engines/locate.h"
#include "engines/residency.h"
#include "engines/side_work.h"
#include "pool/allocators.h"
#include "pool/pool.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/vacancies.h"
#include "storage/write_hook.h"

namespace unimem {
namespace {

constexpr std::string_view kRehomed = "re-homed once, since the engine cannot reach these bytes";

constexpr std::string_view kComesAndGoes = "input copied, since each new one would be registered";
constexpr std::string_view kOwnBuffer = "weight given a buffer of its own, once, for convolutions";

bool is_in_place(const Location& location) {
  return location.bytes && !(location.wants_own_buffer && location.bytes->offset != 0);
}

bool locate_all(Engine& engine, const Access& access, std::span<Location> locations) {
  if (engine.has_own_memory() || gpu_blocks.bytes > 0)
    residency::find_blocks(engine, access, locations);
  bool all = true;
  for (size_t i = 0; i < locations.size(); ++i) {
    const BlockRef& block = locations[i].block;
    const size_t offset = locations[i].is_a_part ? -locations[i].first : 0;
    locations[i].bytes = block ? NativeBytes{block->address(), offset}
                               : locate(engine, *access.uses[i].storage, locations[i].alignment);
    all &= is_in_place(locations[i]);
  }
  return all;
}

void bring_within_reach(c10::StorageImpl& storage, size_t alignment) {
  Ownership lock;
  const void* data = storage.data();
  const Holder* holder = holder_of(lock, storage);
  const std::shared_ptr<MappedFile> file = holder ? holder->buffer->file : nullptr;
  const bool is_slice = holder && holder->range.begin != holder->buffer->range.begin;
  const bool may_move = can_relocate(lock, storage);
  lock.unlock();
  const bool is_aligned = reinterpret_cast<uintptr_t>(data) % alignment == 0;
  if (!may_move) return file && is_aligned ? file->leave_file(kRehomed) : void();
  if (pool::heap_of(data) && !is_slice) return;  // Another block would be out of reach too.
  const audit::Span span("re-home");
  audit::note_copy(kRehomed, storage.nbytes());
  // Unlike a device's heap, that one seldom has a block that queued kernels may still use.
  relocate(storage, data, *pinned_allocator());
}

// See Note [Inputs that come and go are copied].
void copy_if_there_is_a_vacancy(c10::StorageImpl& storage) {
  if (internals::deleter_of(storage) != &release_holder) return;
  Ownership lock;
  const void* data = storage.data();
  const Holder* holder = holder_of(lock, storage);
  if (!holder) return;
  Buffer& buffer = *holder->buffer;
  // One that is moved a second time is no such input.
  const bool is_new = !std::exchange(buffer.has_met_engine, true) && buffer.mappings.empty() &&
                      !buffer.heap && !buffer.file && !buffer.is_pinned;
  if (!is_new || !holder->range.contains(buffer.range) || !can_relocate(lock, storage) ||
      !vacancies.take(buffer.size)) {
    return;
  }
  lock.unlock();
  const audit::Span span("re-home");
  audit::note_copy(kComesAndGoes, storage.nbytes());
  if (!relocate(storage, data, *pinned_allocator())) return;
  lock.lock();
  // It is kept until its kernels are done, so that the next copy need not wait for those.
  if (Holder* copy = holder_of(lock, storage))
    copy->buffer->leaves_vacancy = copy->buffer->mapped = true;
}

void give_own_buffer(c10::StorageImpl& storage) {
  if (!can_relocate(Ownership(), storage)) {
    return audit::note_copy("the engine copies a shared weight for a convolution",
                            storage.nbytes());
  }
  audit::note_copy(kOwnBuffer, storage.nbytes());
  relocate(storage, storage.data(), *page_allocator());
}

// False if only waiting now would keep the host from racing the kernel.
bool guard_from_host(const Ownership& lock, const Access::Use& use) {
  Holder* holder = holder_of(lock, *use.storage);
  if (!holder) return use.storage->resizable() && !is_exported(lock, *use.storage);
  Buffer& buffer = *holder->buffer;
  buffer.last_use = pending::queued;
  bool may_read = buffer.origin == Origin::Foreign || is_exported(lock, *use.storage);
  bool may_write = may_read;
  for (Holder& other : buffer.holders) {
    if (!holder->shares) break;
    if (!other.storage || other.only_reads || other.promise != Promise::None ||
        !other.range.overlaps(holder->range)) {
      continue;
    }
    c10::StorageImpl& sharer = *internals::target_of(*other.storage);
    const bool exported = is_exported(lock, sharer);
    if (!exported && !other.on_host()) continue;
    const bool waits = !exported && internals::kHasMaterializers &&
                       can_watch_writes(lock, &other, &sharer, other.range.begin);
    if (waits) watch_writes(lock, other, sharer);
    may_read = true;
    may_write |= !waits;
  }
  return use.intent == Intent::Read ? !may_write || holder->promise == Promise::NoReadsOrWrites
                                    : !may_read || holder->promise != Promise::None;
}

}  // namespace

void for_engine(Engine& engine, Access& access, std::span<Location> locations) {
  for (const Access::Use& use : access.uses) join_side_work(*use.storage);
  if (Capture* capture = Capture::current()) capture->hold_operands(engine, access, locations);
  if (residency::is_on(&engine)) {
    residency::move_written(engine, access, locations);
  } else if (vacancies.any() && !audit::are_copies_forbidden) {
    for (const Access::Use& use : access.uses) copy_if_there_is_a_vacancy(*use.storage);
  }
  access.begin();
  if (locate_all(engine, access, locations) || !engine.facts().maps_host_memory) return;
  access.end();
  for (size_t i = 0; i < locations.size(); ++i) {
    if (is_in_place(locations[i])) continue;
    c10::StorageImpl& storage = *access.uses[i].storage;
    locations[i].bytes ? give_own_buffer(storage)
                       : bring_within_reach(storage, locations[i].alignment);
  }
  access.begin();
  locate_all(engine, access, locations);
}

bool are_settled(Engine& engine, const Access& access, std::span<const Location> locations) {
  const Ownership lock;
  for (size_t i = 0; i < locations.size(); ++i) {
    const BlockRef& block = locations[i].block;
    const bool lasts = block ? block->replica_of || block->owner
                             : !residency::is_on(&engine) || access.uses[i].storage->nbytes() == 0;
    if (!locations[i].bytes || !lasts) return false;
  }
  return gpu_blocks.evicted_bytes == 0 && !running_capture;
}

void realign(c10::StorageImpl& storage, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(storage.data()) % alignment != 0)
    bring_within_reach(storage, alignment);
}

void after_launch(const Access& access, std::span<const Location> locations) {
  bool guarded = true;
  Ownership lock;
  for (size_t i = 0; i < locations.size(); ++i) {
    const bool uses_host = locations[i].bytes && (!locations[i].block || locations[i].is_uploading);
    if (uses_host && access.uses[i].intent != Intent::Read) kernel_writes_host = true;
    if (uses_host) guarded &= guard_from_host(lock, access.uses[i]);
  }
  lock.unlock();
  if (std::exchange(kernel_writes_host, false)) last_write_to_host = pending::queued.load();
  if (guarded) return;
  join_side_work();
  pending::wait();
}

}  // namespace unimem
