#include "tensor/reach.h"

#include "base/audit.h"
#include "base/pending.h"
#include "engines/engine.h"
#include "mapping/locate.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "pool/pool.h"
#include "residency/capture.h"
#include "residency/link.h"
#include "residency/residency.h"
#include "storage/exposure.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/vacancies.h"

namespace unimem {
namespace {

constexpr std::string_view kRehomed = "re-homed once, since the engine cannot reach these bytes";

constexpr std::string_view kComesAndGoes = "input copied, since each new one would be registered";
constexpr std::string_view kOwnBuffer = "weight given a buffer of its own, once, for convolutions";

bool is_in_place(const Location& location) {
  return location.bytes && !(location.wants_own_buffer && location.bytes->offset != 0);
}

bool locate_all(Engine& engine, const Uses& uses, std::span<Location> locations) {
  if (engine.has_own_memory() || gpu_blocks.count > 0)
    residency::find_blocks(engine, uses, locations);
  bool all = true;
  for (size_t i = 0; i < locations.size(); ++i) {
    const BlockRef& block = locations[i].block;
    const size_t offset = locations[i].is_a_part ? -locations[i].first : 0;
    locations[i].bytes = block ? NativeBytes{block->address(), offset}
                               : locate(engine, *uses.list[i].storage, locations[i].alignment);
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
  const bool fits = reinterpret_cast<uintptr_t>(data) % alignment == 0;
  if (!may_move) return file && fits ? file->leave_file(kRehomed) : void();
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
      !vacancies.take(buffer.range.size())) {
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

bool uses_the_hosts_bytes(const Location& location) {
  return location.bytes && (!location.block || location.is_uploading);
}

bool is_guarded(const Ownership& lock, const Use& use) {
  const Exposure exposure = watch_sharers(lock, *use.storage);
  return use.intent == Intent::Read ? !exposure.host_writes : !exposure.host_reads;
}

}  // namespace

void for_engine(Engine& engine, Uses& uses, std::span<Location> locations) {
  residency::return_to_given_addresses();
  Capture* const capture = Capture::current();
  if (capture || residency::is_on(&engine) || vacancies.any()) {
    start_uses(uses);
    if (capture) capture->hold_operands(engine, uses, locations);
    if (residency::is_on(&engine)) {
      residency::move_written(engine, uses, locations);
    } else if (vacancies.any() && !audit::are_copies_forbidden) {
      for (const Use& use : uses.list) copy_if_there_is_a_vacancy(*use.storage);
    }
    const auto is_written = [](const Use& use) { return use.intent != Intent::Read; };
    if (std::ranges::any_of(uses.list, is_written)) prepare_writes(uses);
  } else {
    begin_uses(uses);
  }
  if (locate_all(engine, uses, locations) || !engine.facts().maps_host_memory) return;
  for (size_t i = 0; i < locations.size(); ++i) {
    if (is_in_place(locations[i])) continue;
    c10::StorageImpl& storage = *uses.list[i].storage;
    locations[i].bytes ? give_own_buffer(storage)
                       : bring_within_reach(storage, locations[i].alignment);
  }
  prepare_writes(uses);
  locate_all(engine, uses, locations);
}

bool are_settled(Engine& engine, const Uses& uses, std::span<const Location> locations) {
  const Ownership lock;
  for (size_t i = 0; i < locations.size(); ++i) {
    const BlockRef& block = locations[i].block;
    const bool lasts = block ? block->replica_of || block->owner
                             : !residency::is_on(&engine) || uses.list[i].storage->nbytes() == 0 ||
                                   has_given_address(lock, *uses.list[i].storage);
    if (!locations[i].bytes || !lasts || locations[i].was_evicted) return false;
  }
  return !running_capture;
}

void realign(c10::StorageImpl& storage, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(storage.data()) % alignment != 0)
    bring_within_reach(storage, alignment);
}

bool are_guarded(const Ownership& lock, const Uses& uses, std::span<const Location> locations) {
  bool guarded = true;
  for (size_t i = 0; i < locations.size(); ++i) {
    if (uses_the_hosts_bytes(locations[i])) guarded &= is_guarded(lock, uses.list[i]);
  }
  return guarded;
}

void hand_to_queue(Engine& engine, const Uses& uses, std::span<const Location> locations) {
  if (std::ranges::none_of(locations, uses_the_hosts_bytes)) return;
  for (size_t i = 0; engine.has_own_memory() && i < locations.size(); ++i) {
    if (!locations[i].bytes || locations[i].block) continue;
    const size_t nbytes = std::min(locations[i].bytes_touched(), uses.list[i].storage->nbytes());
    audit::note_crossing(audit::Crossing::InPlace,
                         uses.list[i].intent == Intent::Write ? 2 * nbytes : nbytes);
  }
  Ownership lock;
  for (size_t i = 0; i < locations.size(); ++i) {
    const Use& use = uses.list[i];
    const Holder* holder =
        uses_the_hosts_bytes(locations[i]) ? holder_of(lock, *use.storage) : nullptr;
    // An upload has noted its own use.
    if (!holder || locations[i].block) continue;
    note_queued_use(lock, *holder->buffer, use.intent);
    if (holder->buffer->heap == pool::kPinned) note_use_of_pinned_heap(lock);
  }
  if (are_guarded(lock, uses, locations)) return;
  lock.unlock();
  pending::wait();
}

}  // namespace unimem
