#include "pool/arena.h"

#include <utility>

#include "pool/history.h"

namespace unimem {
namespace {

// A block for the bytes of `block` from `data` on, or null if those are all or none.
std::unique_ptr<Block> tail_of(const Block& block, char* data) {
  const size_t size = block.data + block.size - data;
  if (size == 0 || size == block.size) return nullptr;
  return std::unique_ptr<Block>(new Block{block.segment, data, size});
}

int64_t signed_size(size_t size) {
  return static_cast<int64_t>(size);
}

void record_segment(history::Action action, const Ledger& ledger, const Segment& segment) {
  if (!history::is_recording) return;
  history::note({action, ledger.device, reinterpret_cast<uintptr_t>(segment.base), segment.size});
}

}  // namespace

Block* Arena::find(size_t size) const {
  const auto found = free_.lower_bound(size);
  return found == free_.end() ? nullptr : *found;
}

Block* Arena::grow(size_t size, int node) {
  char* base = map_pages(size, kind, node);
  if (!base) return nullptr;
  auto& segment = segments_[base] = std::make_unique<Segment>(*this, base, size, kind);
  segment->first = new Block{segment.get(), base, size};
  enlist(segment->first);
  count(ledger_.stats.segment, 1);
  count(ledger_.stats.reserved_bytes, signed_size(size));
  ++ledger_.stats.num_device_alloc;
  record_segment(history::Action::SegmentAlloc, ledger_, *segment);
  if (segment->hugetlb) commit(segment->first);
  return segment->first;
}

void Arena::keep(Block* whole) {
  for (size_t offset = 0; offset < whole->size; offset += base_page_size()) whole->data[offset] = 0;
  commit(whole);
  forget_idle(whole);
  whole->segment->kept = true;
  ledger_.kept += whole->size;
}

Block* Arena::take(Block* block, size_t size) {
  // This may throw, so it comes before any change.
  std::unique_ptr<Block> rest = tail_of(*block, block->data + size);
  delist(block);
  if (rest) {
    cut(block, std::move(rest));
    enlist(block->next);
  }
  commit(block);
  return block;
}

void Arena::cut(Block* block, std::unique_ptr<Block> rest) {
  rest->previous = block;
  rest->next = block->next;
  if (rest->next) rest->next->previous = rest.get();
  block->size -= rest->size;
  block->next = rest.release();
}

void Arena::absorb_next(Block* block) {
  const std::unique_ptr<Block> next(block->next);
  block->size += next->size;
  block->next = next->next;
  if (block->next) block->next->previous = block;
}

void Arena::commit(Block* block) {
  if (const size_t added = block->segment->uncommitted(block->data, block->size)) {
    block->segment->commit(block->data, block->size);
    ledger_.committed += added;
  }
}

[[gnu::noinline]] void Arena::give_back(Block* block) {
  if (block->next && block->next->free) {
    delist(block->next);
    absorb_next(block);
  }
  if (block->previous && block->previous->free) {
    block = block->previous;
    delist(block);
    absorb_next(block);
  }
  enlist(block);
}

[[gnu::noinline]] void Arena::release(Block* block) {
  Segment& segment = *block->segment;
  ledger_.committed -= segment.committed();
  if (block->is_whole_segment()) {
    delist(block);
    delete block;
    count(ledger_.stats.segment, -1);
    count(ledger_.stats.reserved_bytes, -signed_size(segment.size));
    ++ledger_.stats.num_device_free;
    record_segment(history::Action::SegmentFree, ledger_, segment);
    auto released = std::move(segments_.extract(segment.base).mapped());
    if (!released->mappings.empty()) ledger_.dying.push_back(std::move(released));
    return;
  }
  forget_idle(block);
  segment.discard(block->data, block->size);
  ledger_.committed += segment.committed();
}

void Arena::release_all() {
  for (const auto& [base, segment] : segments_) {
    if (std::exchange(segment->kept, false)) ledger_.kept -= segment->size;
  }
  for (auto next = free_.begin(); next != free_.end();) release(*next++);
}

Segment* Arena::segment_at(const void* address) const {
  const auto after = segments_.upper_bound(address);
  if (after == segments_.begin()) return nullptr;
  Segment* segment = std::prev(after)->second.get();
  return address < segment->base + segment->size ? segment : nullptr;
}

void Arena::enlist(Block* block) {
  block->free = true;
  free_.insert(std::move(block->free_entry));
  if (block->size >= block->segment->granule && !block->segment->kept) {
    block->idle_position = block->idle_entry.begin();
    ledger_.idle.splice(ledger_.idle.end(), block->idle_entry);
  }
  if (!block->is_whole_segment()) {
    count(ledger_.stats.inactive_split, 1);
    count(ledger_.stats.inactive_split_bytes, signed_size(block->size));
  }
}

void Arena::delist(Block* block) {
  block->free = false;
  block->free_entry = free_.extract(block);
  forget_idle(block);
  if (!block->is_whole_segment()) {
    count(ledger_.stats.inactive_split, -1);
    count(ledger_.stats.inactive_split_bytes, -signed_size(block->size));
  }
}

void Arena::forget_idle(Block* block) {
  if (!block->idle_position) return;
  block->idle_entry.splice(block->idle_entry.end(), ledger_.idle, *block->idle_position);
  block->idle_position.reset();
}

}  // namespace unimem
