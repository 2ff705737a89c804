// The sizes of moved buffers that a GPU's driver had registered, and that have since been freed.
//
// Note [Inputs that come and go are copied]
// A registration and its end cost more than a copy of the same bytes, and the end can wait for the
// GPU. That pays for a weight, and not for a batch, but the two look alike at first. So a
// registered buffer leaves a vacancy when it is freed. The next buffer of about its size takes that
// vacancy, is copied into the pool, and leaves the vacancy again when it is freed. A loop thus soon
// registers nothing, and a model that is loaded later has only a few of its weights copied.
#pragma once

#include <array>
#include <atomic>
#include <bit>

#include "pool/pages.h"

namespace unimem {

// Guarded by Lock::Ownership, but for any().
class Vacancies {
 public:
  bool any() const { return total_.load(std::memory_order_relaxed) > 0; }

  void leave(size_t nbytes) {
    if (count_for(nbytes) == kMostOfASize || total_ + std::bit_floor(nbytes) > kMostBytes) return;
    ++count_for(nbytes), total_ += std::bit_floor(nbytes);
  }
  bool take(size_t nbytes) {
    if (count_for(nbytes) == 0) return false;
    return --count_for(nbytes), total_ -= std::bit_floor(nbytes), true;
  }
  void clear() { counts_ = {}, total_ = 0; }

 private:
  static constexpr size_t kMostOfASize = 16, kMostBytes = 256 * kMiB;

  uint8_t& count_for(size_t nbytes) { return counts_[std::bit_width(nbytes)]; }

  std::array<uint8_t, 65> counts_ = {};
  std::atomic<size_t> total_{0};
};
inline Vacancies vacancies;

}  // namespace unimem
