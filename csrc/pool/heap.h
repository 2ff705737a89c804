// One device's memory: which arena serves a request, and how much stays cached.
// Not thread-safe: the pool locks.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <array>

#include "base/flags.h"
#include "pool/arena.h"

namespace unimem {

enum class Refusal { Fraction, Available, System };

class Heap {
 public:
  // GPU libraries pick their fastest kernels for operands aligned to 256 bytes.
  static constexpr size_t kAlignment = 256;
  // Whether so many more bytes of ordinary pages are available.
  using IsAvailable = c10::function_ref<bool(size_t)>;

  // Null if the memory cannot be had. refusal() then says why.
  Block* allocate(size_t nbytes, PagePolicy policy, IsAvailable is_available);
  void free(Block* block);
  // A block that only CPU tensors hold counts neither in the statistics nor against the limit.
  void set_on_device(Block& block, bool on_device);
  // For bytes from elsewhere, of which the device's tensors held `before` and now hold `after`.
  void count_moved(size_t before, size_t after);
  // Adds a resident segment, for small blocks or for large ones, that only empty_cache() removes.
  bool reserve(size_t nbytes, bool small, PagePolicy policy, IsAvailable is_available);
  void empty_cache();
  // Later requests go to new arenas, while the old ones only take their blocks back.
  void retire_hugetlb_arenas();

  Segment* segment_at(const void* address) const;
  void for_each_segment(c10::function_ref<void(Segment&)> visit) const;
  std::vector<std::unique_ptr<Segment>>& dying() { return ledger_.dying; }

  void set_device(c10::DeviceIndex index) { ledger_.device = index; }
  Refusal refusal() const { return refusal_; }
  DeviceStats& stats() { return ledger_.stats; }
  size_t in_use() const { return in_use_; }  // By blocks, whoever holds them.
  size_t allocated() const { return ledger_.stats.allocated_bytes[0].current; }
  size_t reserved() const { return ledger_.stats.reserved_bytes[0].current; }
  size_t committed() const { return ledger_.committed; }

  int node = kAnyNode;
  size_t limit = SIZE_MAX;  // On committed bytes.

 private:
  static constexpr size_t kLargestQuickBlock = 16 * kKiB;
  static constexpr size_t kQuickListLength = 16;
  using QuickList = c10::SmallVector<Block*, kQuickListLength>;

  void count(Block& block, bool counted);
  void count_for_host(const Block& block, int64_t sign);
  bool fits_limit(size_t added) const { return committed() - on_host_ + added <= limit; }
  Arena& arena_for(bool small, PagePolicy policy);
  Block* carve(Arena& arena, size_t size, IsAvailable is_available);
  Block* grow(Arena& arena, size_t size);
  bool admits(const Arena& arena, size_t added, IsAvailable is_available);
  QuickList* quick_list(const Arena& arena, size_t size);
  void trim_to(size_t committed);

  Ledger ledger_;
  std::vector<std::unique_ptr<Arena>> arenas_;
  Arena* serving_[kPageKinds][2] = {};  // By kind, then by whether blocks are small.
  // The latest freed blocks of each small size, unmerged: reuse is O(1) and cache-warm.
  std::array<QuickList, kLargestQuickBlock / kAlignment> quick_;
  size_t in_use_ = 0, on_host_ = 0;
  size_t high_water_ = 0;  // The most in use since the cache was last emptied.
  Refusal refusal_ = Refusal::System;
};

}  // namespace unimem
