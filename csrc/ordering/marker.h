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

  explicit Marker(bool timed);

  bool is_reached();
  void wait();
  // Waits for both.
  double milliseconds_until(Marker& end);

  const Clock::time_point made = Clock::now();

 private:
  Engine* const engine_;
  const uint64_t position_;
  std::optional<c10::Event> event_;
  std::atomic<bool> reached_{false};
};

}  // namespace unimem
