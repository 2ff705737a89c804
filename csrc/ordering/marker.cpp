#include "ordering/marker.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include "engines/engine.h"
#include "ordering/queue.h"

namespace unimem {
namespace {

c10::Stream stream_of(const Engine& engine) {
  return c10::impl::VirtualGuardImpl(engine.device().type()).getStream(engine.device());
}

}  // namespace

Marker::Marker(bool timed, Marker* earlier)
    : engine_(timed ? queue::active_engine() : queue::chosen_engine()),
      position_(queue::position()) {
  if (!engine_) return;
  try {
    has_given_handle_ = earlier && earlier->has_given_handle_ && earlier->engine_ == engine_;
    event_ = has_given_handle_ ? std::move(earlier->event_) : engine_->record(timed);
    if (has_given_handle_) engine_->on_its_stream([&] { event_->record(stream_of(*engine_)); });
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
  has_given_handle_ = event_.has_value();
  return event_ ? event_->eventId() : nullptr;
}

void Marker::block() {
  if (!has_given_handle_) return;
  const queue::Launch queueing(*engine_);
  engine_->on_its_stream([&] { event_->block(stream_of(*engine_)); });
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
