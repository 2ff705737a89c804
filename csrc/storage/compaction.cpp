#include "storage/compaction.h"

#include <c10/util/flat_hash_map.h>

#include "base/audit.h"
#include "base/scoped.h"
#include "pool/pages.h"
#include "storage/relocation.h"

namespace unimem {
namespace {

constexpr std::string_view kOutlived = "slice that outlived the rest of its buffer";

auto& wasteful = *new ska::flat_hash_set<Buffer*>();  // Guarded by Lock::Ownership.

bool is_a_slice_off_16_bytes(const Holder& holder) {
  return holder.range.begin != holder.buffer->range.begin && !is_aligned(holder.range.begin);
}

}  // namespace

void compact_later(const Ownership&, Buffer& buffer) {
  wasteful.insert(&buffer);
  any_buffer_is_wasteful = true;
}

void forget_compaction(const Ownership&, Buffer& buffer) {
  if (any_buffer_is_wasteful.load(std::memory_order_relaxed)) wasteful.erase(&buffer);
}

void discard_unheld_pages(const Ownership&, const Buffer& buffer, ByteRange released) {
  if (buffer.file || buffer.mapped || buffer.origin != Origin::Private) return;
  std::vector<ByteRange> held{{released.end, released.end}};
  for (const Holder& holder : buffer.holders) {
    if (holder.range.contains(released)) return;
    if (holder.range.overlaps(released)) held.push_back(holder.range);
  }
  std::ranges::sort(held, {}, &ByteRange::begin);
  const char* unheld = released.begin;
  for (const ByteRange& range : held) {
    const ByteRange pages =
        whole_pages_in({unheld, std::max(unheld, range.begin)}, base_page_size());
    if (pages.size() > 0) discard_pages(const_cast<char*>(pages.begin), pages.size());
    unheld = std::max(unheld, range.end);
  }
}

void leave_larger_buffer(c10::StorageImpl& storage) {
  const auto is_needed = [&](const Ownership& lock) {
    const Holder* holder = holder_of(lock, storage);
    return holder && !holder->on_host() && !holder->buffer->file &&
           (2 * holder->range.size() < holder->buffer->range.size() ||
            is_a_slice_off_16_bytes(*holder)) &&
           can_relocate(lock, storage);
  };
  if (exchange_bytes(storage, {is_needed, Exchange::Patience::None})) {
    audit::note_copy_later("slice is shared, and would keep its whole buffer", storage.nbytes());
  }
}

void compact_wasteful_buffers() {
  thread_local bool compacting = false;  // Each slice that leaves makes its Buffer more wasteful.
  if (compacting) return;
  const Scoped once(compacting, true);
  std::vector<std::pair<WeakStorage, const Buffer*>> slices;
  for (const Ownership lock; Buffer* buffer : wasteful) {
    for (const Holder& holder : buffer->holders) {
      if (holder.storage && !holder.on_host()) slices.emplace_back(*holder.storage, buffer);
    }
  }
  bool done = true;
  for (const auto& [slice, buffer] : slices) {
    const auto storage = slice.lock();
    size_t nbytes = 0;
    const auto is_needed = [&, buffer = buffer](const Ownership& lock) {
      const Holder* holder = holder_of(lock, *storage);
      nbytes = storage->nbytes();
      return holder && holder->buffer == buffer && can_relocate(lock, *storage);
    };
    try {
      if (storage && exchange_bytes(*storage, {is_needed, Exchange::Patience::None})) {
        audit::note_copy_later(kOutlived, nbytes);
      } else if (storage) {
        done &= !is_needed(Ownership());
      }
    } catch (const c10::OutOfMemoryError&) {
      break;  // They stay where they are.
    }
  }
  const Ownership lock;
  for (const auto& [slice, buffer] : slices) {
    if (done) wasteful.erase(const_cast<Buffer*>(buffer));
  }
  if (slices.empty()) wasteful.clear();
  any_buffer_is_wasteful = !wasteful.empty();
}

}  // namespace unimem
