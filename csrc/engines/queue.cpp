#include "engines/queue.h"

#include <pthread.h>

#include <deque>

#include "base/locks.h"
#include "engines/engine.h"
#include "pool/pages.h"
#include "pool/pool.h"

namespace unimem::queue {
namespace {

// Held bytes cannot be reused, so a long run of launches stops for a fence now and then.
constexpr size_t kMostHeldBytes = 256 * kMiB;
constexpr size_t kMostHeldLaunches = 1024;

struct Launch {
  uint64_t number;
  size_t nbytes;
  std::vector<c10::Storage> operands;
};

std::atomic<Engine*> active{nullptr};
std::atomic<void (*)()> pending_chooser{nullptr};
std::atomic<bool> fences_removed{false};

// The rest changes under Lock::Engine.
std::atomic<Engine*> busy{nullptr};  // Has run the launches that are not yet known to be done.
std::atomic<uint64_t> launched{0}, finished{0};
auto& held = *new std::deque<Launch>();
size_t held_bytes = 0;

void retire_up_to(uint64_t number) {
  std::vector<Launch> done;  // Dies after the lock: freeing bytes can unmap them.
  const std::lock_guard lock(mutex_for(Lock::Engine));
  finished = std::max(finished.load(), number);
  for (; !held.empty() && held.front().number <= number; held.pop_front()) {
    held_bytes -= held.front().nbytes;
    done.push_back(std::move(held.front()));
  }
}

// A child gets finished bytes, and the cpu engine: no GPU driver survives a fork.
void before_fork() {
  try {
    if (finished != launched) busy.load()->fence();
  } catch (const std::exception&) {
    // The parent's next fence reports it.
  }
}

void in_child() {
  active = nullptr;
  pending_chooser = nullptr;
  finished = launched.load();
}

void watch_forks() {
  // Registered after the locks' handlers, so it runs before they are taken.
  [[maybe_unused]] static const int once = pthread_atfork(before_fork, nullptr, in_child);
}

}  // namespace

Engine* active_engine() {
  if (const auto choose = pending_chooser.load()) choose();
  return active;
}

void set_active_engine(Engine* engine) {
  watch_forks();
  pool::when_short(&fence);
  fence();
  active = engine;
  pending_chooser = nullptr;
}

void choose_lazily(void (*chooser)()) {
  set_active_engine(nullptr);
  pending_chooser = chooser;
}

void note_launch(Engine& engine, std::vector<c10::Storage> operands) {
  if (busy != &engine) fence();  // Another thread changed the engine under a running op.
  size_t nbytes = 0;
  for (const c10::Storage& storage : operands) nbytes += storage.nbytes();
  bool crowded = false;
  {
    const std::lock_guard lock(mutex_for(Lock::Engine));
    busy = &engine;
    held.push_back({++launched, nbytes, std::move(operands)});
    held_bytes += nbytes;
    crowded = held_bytes > kMostHeldBytes || held.size() > kMostHeldLaunches;
  }
  if (crowded || active != &engine) fence();
}

void fence() {
  const uint64_t number = launched;
  if (finished >= number) return;
  if (!fences_removed) busy.load()->fence();
  retire_up_to(number);
}

bool idle() {
  const uint64_t number = launched;
  if (finished >= number) return true;
  if (!busy.load()->idle()) return false;
  retire_up_to(number);
  return true;
}

void set_fences_removed_unsafe(bool removed) {
  fences_removed = removed;
}

}  // namespace unimem::queue
