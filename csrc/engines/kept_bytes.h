// Bytes that stay as they are until a GPU has reached some position in its queue. Not thread-safe.
// See Note [Freed bytes may still be in use].
#pragma once

#include <c10/util/flat_hash_map.h>

#include <deque>
#include <vector>

#include "base/torch_internals.h"

namespace unimem {

class KeptBytes {
 public:
  // What has been let go. Freeing it takes locks, and perhaps the GIL.
  struct Released {
    std::vector<std::shared_ptr<void>> freed;
    std::vector<c10::Storage> cow;
  };

  void keep(uint64_t position, std::shared_ptr<void> bytes, size_t nbytes) {
    freed_.push_back({position, std::move(bytes), nbytes});
    freed_bytes_ += nbytes;
    added_bytes_ += nbytes + kOverhead;
  }

  // False if those copy-on-write bytes have no holder here yet.
  bool renew_cow(uint64_t position, const void* data) {
    const auto found = cow_.find(data);
    if (found != cow_.end()) found->second.position = position;
    return found != cow_.end();
  }

  void keep_cow(uint64_t position, const c10::Storage& holder) {
    if (renew_cow(position, holder.data())) return;
    cow_.emplace(holder.data(), Cow{position, holder});
    added_bytes_ += holder.nbytes() + kOverhead;
  }

  Released release_up_to(uint64_t position) {
    Released released;
    for (; !freed_.empty() && freed_.front().position <= position; freed_.pop_front()) {
      freed_bytes_ -= freed_.front().nbytes;
      released.freed.push_back(std::move(freed_.front().bytes));
    }
    for (auto entry = cow_.begin(); !cow_.empty() && entry != cow_.end();) {
      if (entry->second.position > position) {
        ++entry;
        continue;
      }
      released.cow.push_back(std::move(entry->second.holder));
      entry = cow_.erase(entry);
    }
    return released;
  }

  // Whether so much lives only for the queue's sake that a wait is worth it. Weights that are
  // copy-on-write do not count, since they have other holders.
  bool is_crowded() {
    if (added_bytes_ < kMostBytes / 4) return false;
    added_bytes_ = 0;
    size_t total = freed_bytes_ + freed_.size() * kOverhead;
    for (const auto& [data, cow] : cow_) {
      if (internals::is_last_cow_holder(cow.holder.data_ptr())) {
        total += cow.holder.nbytes() + kOverhead;
      }
    }
    return total > kMostBytes;
  }

 private:
  static constexpr size_t kMostBytes = size_t{256} << 20;
  static constexpr size_t kOverhead = size_t{64} << 10;  // Drivers limit the number of mappings.

  struct Freed {
    uint64_t position;
    std::shared_ptr<void> bytes;
    size_t nbytes;
  };
  struct Cow {
    uint64_t position;
    c10::Storage holder;
  };

  std::deque<Freed> freed_;
  ska::flat_hash_map<const void*, Cow> cow_;
  size_t freed_bytes_ = 0;
  size_t added_bytes_ = 0;  // Since the latest look.
};

}  // namespace unimem
