// Freed bytes that stay as they are until a GPU has reached some position in its queue. Not
// thread-safe. See Note [Freed bytes may still be in use].
#pragma once

#include <deque>
#include <memory>
#include <vector>

namespace unimem {

class KeptBytes {
 public:
  // What has been let go. Freeing it takes locks, and perhaps the GIL.
  using Released = std::vector<std::shared_ptr<void>>;

  void keep(uint64_t position, std::shared_ptr<void> bytes, size_t nbytes) {
    kept_.push_back({position, std::move(bytes), nbytes + kOverhead});
    total_ += kept_.back().cost;
  }

  Released release_up_to(uint64_t position) {
    Released released;
    for (; !kept_.empty() && kept_.front().position <= position; kept_.pop_front()) {
      total_ -= kept_.front().cost;
      released.push_back(std::move(kept_.front().bytes));
    }
    return released;
  }

  // Whether so much lives only for the queue's sake that a wait is worth it.
  bool is_crowded() const { return total_ > kMostBytes; }

 private:
  static constexpr size_t kMostBytes = size_t{256} << 20;
  static constexpr size_t kOverhead = size_t{64} << 10;  // Drivers limit the number of mappings.

  struct Entry {
    uint64_t position;
    std::shared_ptr<void> bytes;
    size_t cost;
  };

  std::deque<Entry> kept_;
  size_t total_ = 0;
};

}  // namespace unimem
