// What the folders below the engines know of a GPU's unfinished work.
//
// Note [Freed bytes may still be in use]
// Nothing holds a kernel's operands while it is queued. A freed pool block goes straight to the
// next tensor, which is safe on the GPU, since kernels run in order. The host is not in that
// order, so it calls wait() between allocating a block and touching it. Bytes that leave the pool,
// or never were in it, could be reused by anyone: their last owner hands them to keep().
#pragma once

#include <atomic>
#include <memory>

namespace unimem::pending {

struct Hooks {
  void (*wait)();
  void (*keep)(std::shared_ptr<void> bytes, size_t nbytes);
};

inline std::atomic<const Hooks*> hooks{nullptr};  // Null until a GPU engine has been active.

// Returns when all queued work is done. Call both with no lock held.
inline void wait() {
  if (const Hooks* current = hooks) current->wait();
}

// Drops `bytes` once the work that is queued now is done, and does not wait for that.
inline void keep(std::shared_ptr<void> bytes, size_t nbytes) {
  if (const Hooks* current = hooks) current->keep(std::move(bytes), nbytes);
}

}  // namespace unimem::pending
