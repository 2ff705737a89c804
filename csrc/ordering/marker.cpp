#include "ordering/marker.h"

#include "engines/engine.h"
#include "ordering/queue.h"

namespace unimem {

Marker::Marker(bool timed)
    : engine_(timed ? queue::active_engine() : queue::chosen_engine()),
      position_(queue::position()) {
  if (!engine_) return;
  try {
    event_ = engine_->record(timed);
  } catch (const c10::Error&) {
    queue::synchronize();  // It explains a lost engine.
    throw;
  }
}

bool Marker::is_reached() {
  if (!event_) return queue::idle();
  if (!reached_)
    reached_ = queue::has_reached(*engine_, position_, [&] { return event_->query(); });
  return reached_;
}

void Marker::wait() {
  if (!event_) return queue::synchronize();
  if (!reached_) queue::wait_until(*engine_, position_, [&] { event_->synchronize(); });
  reached_ = true;
}

double Marker::milliseconds_until(Marker& end) {
  for (Marker* marker : {&end, this}) {
    if (!marker->is_reached()) marker->wait();
  }
  if (event_ && engine_ == end.engine_ && !queue::is_lost(*engine_)) {
    return event_->elapsedTime(*end.event_);
  }
  return std::chrono::duration<double, std::milli>(end.made - made).count();
}

}  // namespace unimem
