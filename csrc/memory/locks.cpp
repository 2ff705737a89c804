#include "memory/locks.h"

#include <pthread.h>

namespace unimem {
namespace {

constexpr int kCount = static_cast<int>(Lock::Count);

// Leaked, because tensors are still freed after static destructors have run.
std::mutex* const mutexes = new std::mutex[kCount];

void lock_all() {
  for (int i = 0; i < kCount; ++i) mutexes[i].lock();
}

void unlock_all() {
  for (int i = kCount - 1; i >= 0; --i) mutexes[i].unlock();
}

[[maybe_unused]] const int registered = pthread_atfork(lock_all, unlock_all, unlock_all);

}  // namespace

std::mutex& mutex_for(Lock lock) {
  return mutexes[static_cast<int>(lock)];
}

}  // namespace unimem
