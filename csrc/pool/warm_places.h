// Where an arena's latest freed blocks lay, before they merged with their neighbours.
//
// A kernel deals a tensor out to its threads by position. On the very bytes of a tensor that has
// just died, each thread finds its share in its own core's cache. Best fit alone often returns
// those bytes shifted, and then a thread has to fetch them from another core.
//
// Such a place may lie amid free bytes, and a tensor that stays there strands a hole. So only a few
// live blocks may have left best fit, and none in a segment that the program reserved.
#pragma once

#include <c10/util/SmallVector.h>

#include <algorithm>

#include "base/byte_range.h"
#include "pool/segment.h"

namespace unimem {

// Some bytes in a free block.
struct Place {
  Block* block = nullptr;
  char* data = nullptr;
  size_t size = 0;
  bool stray = false;  // Not where best fit would put it.
};

class WarmPlaces {
 public:
  // The latest of exactly that size, or null.
  const Place* find(size_t size) const {
    if (strays_.size() == kMost) return nullptr;
    const auto found = std::find_if(places_.rbegin(), places_.rend(),
                                    [&](const Place& place) { return place.size == size; });
    return found == places_.rend() ? nullptr : &*found;
  }

  void note_stray(const Block* block) { strays_.push_back(block); }

  void note_freed(Block* block) {
    if (block->size < kSmallest || block->size > kLargest || block->segment->kept) return;
    strays_.erase(std::remove(strays_.begin(), strays_.end(), block), strays_.end());
    if (places_.size() == kMost) places_.erase(places_.begin());
    places_.push_back({block, block->data, block->size, /*stray=*/true});
  }

  // For a free block that was split or merged: its places at `to` and beyond now lie in that.
  void move(const Block* from, Block* to) {
    for (Place& place : places_) {
      if (place.block == from && place.data >= to->data) place.block = to;
    }
  }

  // Drops the places that a block overlaps.
  void forget(const Block& block) {
    const auto overlaps = [&](const Place& place) {
      return ByteRange::at(place.data, place.size).overlaps(ByteRange::at(block.data, block.size));
    };
    places_.erase(std::remove_if(places_.begin(), places_.end(), overlaps), places_.end());
  }

 private:
  // One thread fills a smaller block, and no cache holds a larger one.
  static constexpr size_t kSmallest = 64 * kKiB, kLargest = 32 * kMiB;
  static constexpr size_t kMost = 4;  // Of places, since older ones are cold, and of strays.

  c10::SmallVector<Place, kMost> places_;  // The oldest first. Freeing must not allocate.
  c10::SmallVector<const Block*, kMost> strays_;
};

}  // namespace unimem
