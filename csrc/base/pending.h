// What the folders below the engines know of a GPU's unfinished work.
//
// Note [Freed bytes may still be in use]
// Nothing holds a kernel's operands while it is queued. A freed pool block goes straight to the
// next tensor, which is safe on the GPU, since kernels run in order. The host is not in that
// order, so it calls wait() between allocating a block and touching it. Bytes that leave the pool,
// or never were in it, could be reused by anyone: their last owner hands them to keep().
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

namespace unimem::pending {

// Positions in the GPU's queue: the end of all work, and of the work that is known to be done.
inline std::atomic<uint64_t> queued{0}, finished{0};
// That of the last kernel or copy that writes a pinned CPU tensor.
inline std::atomic<uint64_t> last_pinned_write{0};
inline std::atomic<int> launching{0};  // The threads that may be queueing work now.

// While one lives, the program may be launching kernels that we do not see, so no wait is skipped.
class UnseenWork {
 public:
  UnseenWork() { ++count_; }
  UnseenWork(const UnseenWork&) = delete;
  ~UnseenWork() {
    if (any()) ++queued;
    --count_;
  }

  static bool any() { return count_ > 0; }
  static void forget_in_child() { count_ = INT64_MIN / 2; }

 private:
  static inline std::atomic<int64_t> count_{0};
};

// A launch moves `queued` on before it stops counting as `launching`, hence the order.
inline bool has_work() {
  return launching > 0 || UnseenWork::any() || finished < queued;
}

inline std::atomic<void (*)()> synchronize{nullptr};  // The queue's, once a GPU has been active.

// Returns when all queued work is done. Call these with no lock held.
inline void wait() {
  if (const auto call = synchronize.load()) call();
}

// Waits only if the work up to `position` may be unfinished.
inline void wait_for(uint64_t position) {
  if (finished < position) wait();
}

// Drops `bytes` once the work that is queued now is done, and does not wait for that.
void keep(std::shared_ptr<void> bytes, size_t nbytes, bool is_pinned = false);
// Set when large bytes have been kept, so that the next launch asks how far the GPU has come.
inline std::atomic<bool> is_worth_asking{false};
// While this thread frees bytes that no queued work uses.
inline thread_local bool is_retiring = false;
// Whether so much lives only for the queue's sake that a wait is worth it.
inline std::atomic<bool> is_crowded{false};

// Says that the work up to `position` is done.
void retire_up_to(uint64_t position);

}  // namespace unimem::pending
