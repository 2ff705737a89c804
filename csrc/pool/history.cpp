#include "pool/history.h"

#include <chrono>
#include <deque>
#include <list>
#include <map>
#include <utility>

#include "base/locks.h"
#include "base/torch_internals.h"

namespace unimem::history {
namespace {

using Place = std::pair<c10::DeviceIndex, uintptr_t>;

struct Live {
  Event start;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> holders =
      {};  // Only moved bytes have any.
  std::list<Place>::iterator in_moved = {};
};

// Guarded by Lock::History.
struct Record {
  Settings settings = {};
  std::deque<Event> events;
  std::map<Place, Live> live;
  std::list<Place> moved;  // The latest comes first.

  void append(Event event) {
    if (!settings.events) return;
    if (event.action == Action::Alloc && !settings.stacks_of_allocations) event.stack = nullptr;
    const auto now = std::chrono::system_clock::now().time_since_epoch();
    event.microseconds = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
    events.push_back(std::move(event));
    while (events.size() > settings.most_events) events.pop_front();
  }

  // A storage that was given other bytes has let go of these.
  bool end_if_unheld(std::list<Place>::iterator place) {
    Live& bytes = live.at(*place);
    std::erase_if(bytes.holders, [&](const auto& holder) {
      return holder.expired() ||
             reinterpret_cast<uintptr_t>(internals::target_of(holder)->data()) != place->second;
    });
    if (!bytes.holders.empty()) return false;
    for (const Action action : {Action::Free, Action::SegmentFree}) {
      append({action, place->first, place->second, bytes.start.size});
    }
    live.erase(*place);
    moved.erase(place);
    return true;
  }

  void look_at_latest_moves(size_t most_still_held) {
    for (auto next = moved.begin(); next != moved.end() && most_still_held > 0;) {
      if (!end_if_unheld(next++)) --most_still_held;
    }
  }
};

auto& record = *new Record();
constexpr size_t kMovesPerEvent = 16;

thread_local const Stack* kernels_stack = nullptr;

}  // namespace

void configure(std::optional<Settings> settings, bool clear) {
  const std::lock_guard lock(mutex_for(Lock::History));
  record.look_at_latest_moves(SIZE_MAX);
  if (clear) record.events.clear();
  if (!settings) {
    record.live.clear();
    record.moved.clear();
  }
  record.settings = settings.value_or(Settings{});
  is_recording = settings.has_value();
}

[[gnu::noinline]] Stack stack_for(Action action) {
  std::unique_lock lock(mutex_for(Lock::History));
  const Settings settings = record.settings;
  lock.unlock();
  const bool wanted = action == Action::Free ? settings.events && settings.stacks_of_frees
                                             : settings.stacks_of_live_blocks;
  if (!wanted) return nullptr;
  return kernels_stack ? *kernels_stack : settings.gather();
}

[[gnu::noinline]] void KernelScope::open() {
  outer_ = std::exchange(kernels_stack, nullptr);
  stack_ = stack_for(Action::Alloc);
  kernels_stack = &stack_;
}

void KernelScope::close() {
  kernels_stack = *outer_;
}

[[gnu::noinline]] void note(Event event) {
  if (event.device < 0) return;  // Pinned memory is the CPU's.
  const std::lock_guard lock(mutex_for(Lock::History));
  if (!is_recording) return;
  // A new segment may lie where moved bytes were.
  record.look_at_latest_moves(event.action == Action::SegmentAlloc ? SIZE_MAX : kMovesPerEvent);
  const Place place(event.device, event.address);
  if (event.action == Action::Alloc) record.live.insert_or_assign(place, Live{event});
  if (event.action == Action::Free) record.live.erase(place);
  record.append(std::move(event));
}

void note_move(const c10::Storage& storage) {
  const Place place(storage.device().index(), reinterpret_cast<uintptr_t>(storage.data()));
  const Event start{Action::Alloc, place.first, place.second, storage.nbytes(),
                    stack_for(Action::Alloc)};
  const std::lock_guard lock(mutex_for(Lock::History));
  if (!is_recording || start.size == 0) return;
  record.look_at_latest_moves(kMovesPerEvent);
  if (const auto old = record.live.find(place); old != record.live.end()) {
    if (old->second.holders.empty()) return;  // The pool's.
    record.end_if_unheld(old->second.in_moved);
  }
  const auto [entry, is_new] = record.live.try_emplace(place, Live{start});
  entry->second.holders.push_back(storage.getWeakStorageImpl());
  if (!is_new) return;
  entry->second.in_moved = record.moved.insert(record.moved.begin(), place);
  record.append({Action::SegmentAlloc, place.first, place.second, start.size});
  record.append(start);
}

Snapshot snapshot() {
  const std::lock_guard lock(mutex_for(Lock::History));
  record.look_at_latest_moves(SIZE_MAX);
  Snapshot found{{record.events.begin(), record.events.end()}, {}};
  for (const auto& [place, bytes] : record.live) found.live.push_back(bytes.start);
  return found;
}

}  // namespace unimem::history
