// A record of allocations, frees and moves with their stacks, for torch's memory viewer.
#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <vector>

namespace unimem::history {

using Stack = std::shared_ptr<c10::GatheredContext>;

enum class Action { Alloc, Free, SegmentAlloc, SegmentFree, OutOfMemory };

struct Event {
  Action action;
  c10::DeviceIndex device;
  uintptr_t address;
  size_t size;
  Stack stack = {};
  size_t available = 0;      // To the pool, when it ran out.
  int64_t microseconds = 0;  // Since the epoch.
};

struct Settings {
  bool stacks_of_live_blocks, events, stacks_of_allocations, stacks_of_frees;
  size_t most_events;
  Stack (*gather)();
};

// Empty ends the recording. The events stay until they are cleared.
void configure(std::optional<Settings> settings, bool clear);

inline std::atomic<bool> is_recording{false};

// The calling thread's stack, if the settings want it. It may take the GIL, so hold no lock.
Stack stack_for(Action action);

// A kernel may allocate while it holds a lock of torch's, such as a generator's, for which the
// thread with the GIL is waiting. So while one of these lives, the stack is that from its start.
class KernelScope {
 public:
  KernelScope() {
    if (is_recording.load(std::memory_order_relaxed)) [[unlikely]]
      open();
  }
  KernelScope(const KernelScope&) = delete;
  KernelScope& operator=(const KernelScope&) = delete;
  ~KernelScope() {
    if (outer_) [[unlikely]]
      close();
  }

 private:
  void open();
  void close();

  Stack stack_;
  std::optional<const Stack*> outer_;
};

// The pool calls this with its lock held, which keeps the events of one address in order.
void note(Event event);

// For bytes that a move has put on a device, and that are not the pool's. They are shown as a
// segment of their own. Nothing reports their end, so each later event looks at a few of them.
void note_move(const c10::Storage& storage);

struct Snapshot {
  std::vector<Event> events;
  std::vector<Event> live;  // The allocations and moves that have not ended.
};
Snapshot snapshot();

}  // namespace unimem::history
