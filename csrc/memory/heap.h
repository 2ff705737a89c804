// One device's memory: which arena serves a request, and how much stays cached.
// Not thread-safe: the pool locks.
#pragma once

#include <array>

#include "memory/arena.h"

namespace unimem {

class Heap {
 public:
  // GPU libraries pick their fastest kernels for operands aligned to 256 bytes.
  static constexpr size_t kAlignment = 256;

  // Null if the memory cannot be had, even with the cache dropped.
  Block* allocate(size_t nbytes);
  void free(Block* block);
  void empty_cache();

  Segment* segment_at(const void* address) const;
  std::vector<std::unique_ptr<Segment>>& dying() { return ledger_.dying; }
  DeviceStats& stats() { return ledger_.stats; }
  size_t in_use() const { return ledger_.stats.allocated_bytes[0].current; }
  size_t reserved() const { return ledger_.stats.reserved_bytes[0].current; }

 private:
  static constexpr size_t kLargestQuickBlock = 16 * kKiB;
  static constexpr size_t kQuickListLength = 16;

  Block* carve(Arena& arena, size_t size);
  std::vector<Block*>* quick_list(const Arena& arena, size_t size);
  void trim_to(size_t committed);

  Ledger ledger_;
  Arena small_{ledger_, PageKind::Normal, /*small=*/true};
  Arena large_{ledger_, PageKind::Transparent, /*small=*/false};
  // The latest freed blocks of each small size, unmerged: reuse is O(1) and cache-warm.
  std::array<std::vector<Block*>, kLargestQuickBlock / kAlignment> quick_;
  size_t high_water_ = 0;  // The most in use since the cache was last emptied.
};

}  // namespace unimem
