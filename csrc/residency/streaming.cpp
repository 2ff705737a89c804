#include "residency/streaming.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "base/pending.h"
#include "engines/engine.h"
#include "mapping/locate.h"
#include "residency/budget.h"
#include "residency/eviction.h"
#include "residency/link.h"
#include "storage/mapped_file.h"

namespace unimem::streaming {
namespace {

// Small uploads are left out of the prediction, or a bias would use up the block that was made for
// its weight.
constexpr size_t kSmallIsOneIn = 4096;

struct EarlyPlace {
  BlockRef block;
  std::optional<c10::Event> free_after;
  uint64_t position;  // The queue's, at that event.
};

// Guarded by Lock::Ownership.
auto& early_place = *new std::unique_ptr<EarlyPlace>();
auto& size_after_latest = *new std::shared_ptr<size_t>();

void say_once(Engine& engine, size_t evicted) {
  using c10::CachingAllocator::format_size;
  TORCH_WARN_ONCE(
      "About ", format_size(evicted), " of this program's tensors do not fit in the ",
      format_size(budget::limit(engine)),
      " that unimem has on the GPU, and are uploaded again when they are needed. Results "
      "are the same, but steps are slower. A smaller model, dtype or batch avoids that.");
}

// Pinned pages cross several times faster, and only they cross while the host goes on.
void pin_pages(Engine& engine, c10::StorageImpl& storage, const Buffer& buffer) {
  if (engine.mapper().rules().sees_all_memory || !engine.facts().maps_host_memory ||
      2 * storage.nbytes() < buffer.range.size()) {
    return;
  }
  if (buffer.file && !buffer.file->prepare_for_driver(/*pins=*/true)) {
    buffer.file->leave_file("streamed weights leave their file, to be pinned");
  }
  pin(engine, storage);
}

void make_place(Engine& engine, size_t nbytes, const UseTimes& incoming) {
  if (nbytes == 0 || nbytes > budget::largest_to_stream(engine)) return;
  auto place = std::make_unique<EarlyPlace>();
  if (!(place->block = eviction::allocate_block(engine, nbytes, incoming))) return;
  place->position = pending::queued;
  place->free_after = engine.record(/*timed=*/false);
  const Ownership lock;  // An earlier place dies after it.
  std::swap(early_place, place);
}

}  // namespace

BlockRef upload_again(Engine& engine, c10::StorageImpl& storage, Holder& holder) {
  const size_t nbytes = storage.nbytes();
  const bool is_small = nbytes < budget::limit(engine) / kSmallIsOneIn;
  Ownership lock;
  std::unique_ptr<EarlyPlace> place;
  size_t next = 0;
  if (!is_small) {
    place = std::move(early_place);
    if (size_after_latest) *size_after_latest = nbytes;
    // They take turns, since one weight follows this one in forward and another in backward.
    auto& [this_turn, last_turn] = holder.sizes_of_next_upload;
    std::swap(this_turn, last_turn);
    if (!this_turn) this_turn = std::make_shared<size_t>(last_turn ? *last_turn : 0);
    size_after_latest = this_turn;
    next = *size_after_latest;
  }
  const size_t evicted = gpu_blocks.evicted_bytes;
  const UseTimes uses = holder.uses;
  const uint64_t written_until = holder.buffer->queued.written_until;
  lock.unlock();

  if (place && place->block->nbytes != nbytes) place.reset();
  const BlockRef block = place ? place->block : eviction::allocate_block(engine, nbytes, uses);
  if (!block) return {};
  say_once(engine, evicted);
  pin_pages(engine, storage, *holder.buffer);
  const bool overlaps = place && place->free_after && written_until <= place->position;
  upload(storage.data(), *block, nbytes, overlaps ? &*place->free_after : nullptr);
  audit::note_crossing(audit::Crossing::UploadAgain, nbytes);
  make_place(engine, next, uses);
  return block;
}

bool give_up_place() {
  std::unique_ptr<EarlyPlace> place;
  const Ownership lock;
  std::swap(early_place, place);
  return place != nullptr;
}

}  // namespace unimem::streaming
