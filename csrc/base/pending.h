// What the folders below the engines know of a GPU's unfinished work, and of its memory.
//
// Note [Freed bytes may still be in use]
// Nothing holds a kernel's operands while it is queued. A freed pool block goes straight to the
// next tensor, which is safe on the GPU, since kernels run in order. The host is not in that
// order, so it calls wait() between allocating a block and touching it. Bytes that leave the pool,
// or never were in it, could be reused by anyone: their last owner hands them to keep().
#pragma once

#include <atomic>
#include <memory>

namespace c10 {
struct StorageImpl;
}

namespace unimem::pending {

struct WorkingSet {
  size_t limit = 0;  // Zero is no limit.
  size_t used = 0;
  bool is_the_gpus_own = false;  // Otherwise it is a part of the host's memory.
};

struct Hooks {
  void (*wait)();
  void (*keep)(std::shared_ptr<void> bytes, size_t nbytes);
  WorkingSet (*working_set)();
  void (*empty_cache)();
  size_t (*cached)();
  void (*join)(const c10::StorageImpl&);
};

inline std::atomic<const Hooks*> hooks{nullptr};  // Null until a GPU engine has been active.

// Positions in the GPU's queue: the end of all work, and of the work that is known to be done.
inline std::atomic<uint64_t> queued{0}, finished{0};

// See engines/side_work.h.
inline std::atomic<size_t> side_work_count{0};

// Puts any work on another stream that uses the storage into the queue.
inline void join(const c10::StorageImpl& storage) {
  if (side_work_count.load(std::memory_order_relaxed) > 0) [[unlikely]]
    hooks.load()->join(storage);
}

// Returns when all queued work is done. Call these with no lock held.
inline void wait() {
  if (const Hooks* current = hooks) current->wait();
}

// Waits only if the work up to `position` may be unfinished.
inline void wait_for(uint64_t position) {
  if (finished < position) wait();
}

// Drops `bytes` once the work that is queued now is done, and does not wait for that.
inline void keep(std::shared_ptr<void> bytes, size_t nbytes) {
  if (const Hooks* current = hooks) current->keep(std::move(bytes), nbytes);
}

// What the allocator has cached of an engine that keeps its results there.
inline size_t cached_by_engine() {
  const Hooks* current = hooks;
  return current ? current->cached() : 0;
}

// Has the GPU give back what its allocator has cached.
inline void empty_gpu_cache() {
  if (const Hooks* current = hooks) current->empty_cache();
}

// How much memory the GPU should be given at once, and how much it has been.
inline WorkingSet working_set() {
  const Hooks* current = hooks;
  return current ? current->working_set() : WorkingSet{};
}

}  // namespace unimem::pending
