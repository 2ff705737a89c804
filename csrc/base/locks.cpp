#include "base/locks.h"

#include <pthread.h>
#include <unistd.h>

namespace unimem {
namespace {

constexpr int kCount = static_cast<int>(Lock::Count);

// Leaked, because tensors are still freed after static destructors have run.
std::mutex* const mutexes = new std::mutex[kCount];

struct ForkHandlers {
  void (*before)();
  void (*after)(bool in_child);
};
ForkHandlers fork_handlers[kCount];

void lock_all() {
  for (int i = 0; i < kCount; ++i) mutexes[i].lock();
  for (const ForkHandlers& handlers : fork_handlers) {
    if (handlers.before) handlers.before();
  }
}

template <bool kInChild>
void unlock_all() {
  for (const ForkHandlers& handlers : fork_handlers) {
    if (handlers.after) handlers.after(kInChild);
  }
  for (int i = kCount - 1; i >= 0; --i) mutexes[i].unlock();
}

[[maybe_unused]] const int registered =
    pthread_atfork(lock_all, unlock_all<false>, unlock_all<true>);

}  // namespace

void while_forking(Lock lock, void (*before)(), void (*after)(bool in_child)) {
  fork_handlers[static_cast<int>(lock)] = {before, after};
}

void let_other_threads_run() {
  without_gil([] { usleep(20); });
}

std::mutex& mutex_for(Lock lock) {
  return mutexes[static_cast<int>(lock)];
}

}  // namespace unimem
