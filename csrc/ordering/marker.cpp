#include "ordering/marker.h"

#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/queue.h"

namespace unimem {

Marker::Marker(bool timed, Marker* earlier)
    : engine_(timed ? queue::active_engine() : queue::chosen_engine()),
      position_(queue::position()) {
  if (!engine_) return;
  try {
    has_given_handle_ = earlier && earlier->has_given_handle_ && earlier->engine_ == engine_;
    event_ = has_given_handle_ ? std::move(earlier->event_) : engine_->record(timed);
    if (has_given_handle_) event_->record(*engine_->stream());
  } catch (const c10::Error&) {
    queue::synchronize();  // It explains a lost engine.
    throw;
  }
}

bool Marker::is_reached() {
  if (!event_) return queue::idle();
  if (!reached_ || has_given_handle_)
    reached_ = queue::has_reached(*engine_, position_, [&] { return event_->query(); });
  return reached_;
}

void Marker::wait() {
  if (!event_) return queue::synchronize();
  if (!reached_ || has_given_handle_)
    queue::wait_until(*engine_, position_, [&] { event_->synchronize(); });
  reached_ = true;
}

void* Marker::give_handle() {
  has_given_handle_ = event_ && engine_->stream();
  return event_ ? event_->eventId() : nullptr;
}

void Marker::block() {
  if (!has_given_handle_) return;
  const queue::Launch queueing(*engine_);
  event_->block(*engine_->stream());
}

void Marker::block_copies() {
  if (!event_ || !engine_->has_own_memory() || possible_captures > 0 || queue::is_lost(*engine_) ||
      queue::is_forked_from_gpu())
    return;
  if (const auto second = engine_->second_stream()) event_->block(*second);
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
