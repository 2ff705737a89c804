// Blocks out of segments of one page kind. Not thread-safe: the pool locks.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <map>
#include <memory>
#include <set>

#include "pool/segment.h"

namespace unimem {

using DeviceStats = c10::CachingDeviceAllocator::DeviceStats;
using StatArray = c10::CachingAllocator::StatArray;

// Adds to a statistic's total, and to its pool of small or of large blocks.
inline void add_to_stat(StatArray& stat, bool small, int64_t change) {
  using c10::CachingAllocator::StatType;
  for (const auto type :
       {StatType::AGGREGATE, small ? StatType::SMALL_POOL : StatType::LARGE_POOL}) {
    auto& entry = stat[static_cast<size_t>(type)];
    change >= 0 ? entry.increase(change) : entry.decrease(-change);
  }
}

// What the arenas of one device keep together.
struct Ledger {
  c10::DeviceIndex device = -1;
  DeviceStats stats;
  size_t committed = 0;
  size_t kept = 0;  // In segments that the program reserved.
  // Free blocks that may hold pages worth giving back, the longest unused first.
  std::list<Block*> idle;
  // Released segments that the pool destroys once it is unlocked.
  // See Note [Mappings die before their bytes].
  std::vector<std::unique_ptr<Segment>> dying;
};

class Arena {
 public:
  using Segments = std::map<const void*, std::unique_ptr<Segment>>;

  Arena(Ledger& ledger, PageKind kind, bool small) : kind(kind), small(small), ledger_(ledger) {}

  // The smallest free block that holds so much, or null.
  Block* find(size_t size) const;
  // Maps a segment and returns its one free block, or null if the system refuses.
  Block* grow(size_t size, int node);
  // Makes a new segment resident, and keeps it so until release_all().
  void keep(Block* whole);
  // Takes the start of a free block, and leaves the rest free.
  Block* take(Block* block, size_t size);
  void give_back(Block* block);

  // Returns a free block's pages to the system, and its segment too if nothing else is in it.
  void release(Block* block);
  void release_all();

  // The segment that holds `address`, or null.
  Segment* segment_at(const void* address) const;
  const Segments& segments() const { return segments_; }

  void count(StatArray& stat, int64_t change) const { add_to_stat(stat, small, change); }

  const PageKind kind;
  const bool small;

 private:
  struct BySize {
    using is_transparent = void;
    bool operator()(const Block* a, const Block* b) const {
      return a->size != b->size ? a->size < b->size : a->data < b->data;
    }
    bool operator()(const Block* a, size_t size) const { return a->size < size; }
  };

  void cut(Block* block, std::unique_ptr<Block> rest);
  void absorb_next(Block* block);
  void commit(Block* block);
  void enlist(Block* block);
  void delist(Block* block);
  void forget_idle(Block* block);

  Ledger& ledger_;
  std::set<Block*, BySize> free_;
  Segments segments_;
};

}  // namespace unimem
