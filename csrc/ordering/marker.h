// A point in the queue's work, for events and the profiler. Making one never waits.
#pragma once

#include <c10/core/Event.h>

#include <atomic>
#include <chrono>
#include <optional>

namespace unimem {

class Engine;

class Marker {
 public:
  using Clock = std::chrono::steady_clock;

  // An `earlier` one that has given its handle passes its event on, so that the handle lasts.
  explicit Marker(bool timed, Marker* earlier = nullptr);

  bool is_reached();
  void wait();
  // Waits for both.
  double milliseconds_until(Marker& end);

  // The driver's handle of its event, or null if it has none. Whoever has that may record it again,
  // on any stream.
  void* give_handle();
  // Has the engine's later work wait for such a record.
  void block();

  // Has later copies on the second stream wait for it. A side stream's uploads run there.
  void block_copies();

  const Clock::time_point made = Clock::now();

 private:
  Engine* const engine_;
  const uint64_t position_;
  std::optional<c10::Event> event_;
  std::atomic<bool> reached_{false}, has_given_handle_{false};
};

}  // namespace unimem
