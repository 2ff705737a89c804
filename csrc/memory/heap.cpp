#include "memory/heap.h"

namespace unimem {
namespace {

constexpr size_t kLargestSmallBlock = kMiB;

// Blocks share segments because the kernel limits a process to about 65,000 mappings.
size_t segment_size(const Arena& arena, size_t size) {
  if (arena.small) return 4 * kMiB;
  return round_up(size < 16 * kMiB ? 64 * kMiB : size, granule_of(arena.kind));
}

void count_block(DeviceStats& stats, const Block& block, int64_t sign) {
  const Arena& arena = block.segment->arena;
  arena.count(stats.allocation, sign);
  arena.count(stats.allocated_bytes, sign * static_cast<int64_t>(block.size));
  arena.count(stats.requested_bytes, sign * static_cast<int64_t>(block.requested));
}

}  // namespace

// Note [The cache's bounds]
// Freed pages stay resident, because faulting them in again costs more than most kernels do.
// Two bounds hold them in check, and both give back the longest-unused pages first:
//   - committed bytes stay within 1.4x the most ever in use plus 96 MiB, so that sizes which
//     keep changing cannot pile up;
//   - cached bytes stay within a quarter of the machine's memory.
Block* Heap::allocate(size_t nbytes) {
  const size_t size = round_up(nbytes, kAlignment);
  if (size < nbytes || size > (SIZE_MAX >> 2)) return nullptr;
  Arena& arena = size <= kLargestSmallBlock ? small_ : large_;
  Block* block = nullptr;
  if (auto* quick = quick_list(arena, size); quick && !quick->empty()) {
    block = quick->back();
    quick->pop_back();
  } else if (block = carve(arena, size); !block) {
    ++stats().num_alloc_retries;
    empty_cache();
    block = carve(arena, size);
    if (!block) return nullptr;
  }
  block->requested = nbytes;
  count_block(stats(), *block, 1);
  high_water_ = std::max(high_water_, in_use());
  trim_to(high_water_ + high_water_ * 2 / 5 + 96 * kMiB);
  return block;
}

void Heap::free(Block* block) {
  count_block(stats(), *block, -1);
  block->requested = 0;
  Arena& arena = block->segment->arena;
  if (auto* quick = quick_list(arena, block->size); quick && quick->size() < kQuickListLength) {
    quick->push_back(block);
    return;
  }
  arena.give_back(block);
  trim_to(in_use() + physical_memory() / 4);
}

void Heap::empty_cache() {
  for (auto& quick : quick_) {
    for (Block* block : quick) small_.give_back(block);
    quick.clear();
  }
  small_.release_all();
  large_.release_all();
  high_water_ = in_use();
}

Segment* Heap::segment_at(const void* address) const {
  Segment* segment = small_.segment_at(address);
  return segment ? segment : large_.segment_at(address);
}

Block* Heap::carve(Arena& arena, size_t size) {
  Block* block = arena.best_fit(size);
  if (!block) block = arena.grow(segment_size(arena, size));
  if (block) arena.take(block, size);
  return block;
}

std::vector<Block*>* Heap::quick_list(const Arena& arena, size_t size) {
  return arena.small && size <= kLargestQuickBlock ? &quick_[size / kAlignment - 1] : nullptr;
}

void Heap::trim_to(size_t committed) {
  while (ledger_.committed > committed && !ledger_.idle.empty()) {
    Block* oldest = ledger_.idle.front();
    oldest->segment->arena.release(oldest);
  }
}

}  // namespace unimem
