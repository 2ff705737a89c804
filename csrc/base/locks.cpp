#include "base/locks.h"

#include <pthread.h>

namespace unimem {
namespace {

constexpr int kCount = static_cast<int>(Lock::Count);

// Leaked, because tensors are still freed after static destructors have run.
std::mutex* const mutexes = new std::mutex[kCount];

void (*before_fork)() = nullptr;
void (*after_fork)(bool) = nullptr;

void lock_all() {
  for (int i = 0; i < kCount; ++i) mutexes[i].lock();
  if (before_fork) before_fork();
}

template <bool kInChild>
void unlock_all() {
  if (after_fork) after_fork(kInChild);
  for (int i = kCount - 1; i >= 0; --i) mutexes[i].unlock();
}

[[maybe_unused]] const int registered =
    pthread_atfork(lock_all, unlock_all<false>, unlock_all<true>);

}  // namespace

void while_forking(void (*before)(), void (*after)(bool in_child)) {
  before_fork = before;
  after_fork = after;
}

std::mutex& mutex_for(Lock lock) {
  return mutexes[static_cast<int>(lock)];
}

}  // namespace unimem
