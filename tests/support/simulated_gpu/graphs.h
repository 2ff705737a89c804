// Streams that are being captured for a CUDA graph, and the calls that CUDA refuses meanwhile.
#pragma once

#include <memory>

#include "queues.h"

namespace simulated {

struct Capture;

struct Event {
  Clock point;
  double milliseconds = 0;
  std::shared_ptr<Capture> capture = {};  // If it was recorded in one. `point` is then the graph's.
};

// These return zero or CUDA's error, which also spoils the capture.

bool is_capturing(Stream stream);
// For a stream that is. Each replay calls `issue` with its own stream.
int add_node(Stream stream, std::function<void(Stream)> issue);
int record_in_capture(Event& event, Stream stream);
// For when the stream, the event or both belong to a capture.
int wait_in_capture(Stream stream, const Event& event);

// For an allocation, a registration, a wait or a query. The modes of the captures and of this
// thread decide.
int allow_unsafe_call();
// The same for a wait or a query, which no mode allows of what is being captured.
int allow_wait_for(Stream stream);
int allow_wait_for(const Event& event);
int allow_wait_for_the_device();

}  // namespace simulated
