// A replay issues the captured work again, in its order and with the addresses that it had.
#include "graphs.h"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <thread>
#include <utility>

#include "machine.h"
#include "status.h"

namespace simulated {

using Graph = std::vector<std::function<void(Stream)>>;

struct Capture {
  unsigned long long number;
  Stream origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  Graph* graph = new Graph();
  std::map<Stream, Clock> ends = {};  // Of each stream that has joined it.
  bool is_spoilt = false, has_ended = false;

  int spoil(int error) { return is_spoilt = true, error; }
};

namespace {

std::mutex mutex;
auto& captures = *new std::map<Stream, std::shared_ptr<Capture>>();
std::atomic<bool> any_capture{false};
thread_local cudaStreamCaptureMode mode_of_this_thread = cudaStreamCaptureModeGlobal;

std::shared_ptr<Capture> capture_of(Stream stream) {
  const auto found = captures.find(stream);
  return found == captures.end() ? nullptr : found->second;
}

bool forbids_unsafe_calls(const Capture& capture) {
  if (mode_of_this_thread == cudaStreamCaptureModeRelaxed) return false;
  if (capture.thread == std::this_thread::get_id())
    return capture.mode != cudaStreamCaptureModeRelaxed;
  return capture.mode == cudaStreamCaptureModeGlobal &&
         mode_of_this_thread == cudaStreamCaptureModeGlobal;
}

int spoil_if(const std::function<bool(Stream, const Capture&)>& objects) {
  if (!any_capture) return 0;
  const std::lock_guard lock(mutex);
  int error = 0;
  for (const auto& [stream, capture] : captures) {
    if (objects(stream, *capture)) error = capture->spoil(cudaErrorStreamCaptureUnsupported);
  }
  return error;
}

}  // namespace

bool is_capturing(Stream stream) {
  return any_capture && (std::lock_guard(mutex), captures.contains(stream));
}

int add_node(Stream stream, std::function<void(Stream)> issue) {
  const std::lock_guard lock(mutex);
  Capture& capture = *captures.at(stream);
  if (capture.is_spoilt) return cudaErrorStreamCaptureInvalidated;
  capture.graph->push_back(std::move(issue));
  ++capture.ends[stream][stream];
  return 0;
}

int record_in_capture(Event& event, Stream stream) {
  const std::lock_guard lock(mutex);
  event.capture = captures.at(stream);
  event.point = event.capture->ends[stream];
  return event.capture->is_spoilt ? cudaErrorStreamCaptureInvalidated : 0;
}

int wait_in_capture(Stream stream, const Event& event) {
  const std::lock_guard lock(mutex);
  const std::shared_ptr<Capture> own = capture_of(stream), &theirs = event.capture;
  if (!theirs && event.point.empty()) return 0;  // It has never been recorded.
  if (!theirs || theirs->has_ended) return own ? own->spoil(cudaErrorStreamCaptureIsolation) : 0;
  if (own && own != theirs) return own->spoil(cudaErrorStreamCaptureMerge);
  if (!stream) return theirs->spoil(cudaErrorStreamCaptureImplicit);
  captures[stream] = theirs;
  advance(theirs->ends[stream], event.point);
  return 0;
}

int allow_unsafe_call() {
  return spoil_if([](Stream, const Capture& capture) { return forbids_unsafe_calls(capture); });
}

int allow_wait_for(Stream awaited) {
  return spoil_if([&](Stream stream, const Capture& capture) {
    return stream == awaited || forbids_unsafe_calls(capture);
  });
}

int allow_wait_for(const Event& event) {
  if (!event.capture) return allow_unsafe_call();
  const std::lock_guard lock(mutex);
  return event.capture->spoil(cudaErrorCapturedEvent);
}

int allow_wait_for_the_device() {
  return spoil_if([](Stream, const Capture&) { return true; });
}

}  // namespace simulated

using namespace simulated;

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return std::swap(*mode, mode_of_this_thread), cudaSuccess;
}
CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  auto same = static_cast<cudaStreamCaptureMode>(*mode);
  cudaThreadExchangeStreamCaptureMode(&same);
  return driver_answer(mode, same);
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long latest = 0;
  const std::lock_guard lock(mutex);
  if (!stream) return status(cudaErrorStreamCaptureUnsupported);
  if (captures.contains(stream)) return status(cudaErrorIllegalState);
  captures[stream] = std::make_shared<Capture>(Capture{++latest, stream, mode});
  any_capture = true;
  return status();
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const std::lock_guard lock(mutex);
  const std::shared_ptr<Capture> capture = capture_of(stream);
  *graph = nullptr;
  if (!capture) return status(cudaErrorIllegalState);
  if (capture->origin != stream) return status(capture->spoil(cudaErrorStreamCaptureUnmatched));
  std::erase_if(captures, [&](const auto& entry) { return entry.second == capture; });
  any_capture = !captures.empty();
  capture->has_ended = true;
  if (capture->is_spoilt) return status(cudaErrorStreamCaptureInvalidated);
  if (capture->mode != cudaStreamCaptureModeRelaxed &&
      capture->thread != std::this_thread::get_id()) {
    return status(cudaErrorStreamCaptureWrongThread);
  }
  Clock& joined = capture->ends[stream];
  for (auto& [other, end] : capture->ends) {
    if (joined[other] < end[other]) return status(cudaErrorStreamCaptureUnjoined);
  }
  return answer(graph, static_cast<void*>(capture->graph));
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* state,
                                     unsigned long long* number, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (!any_capture) return answer(state, cudaStreamCaptureStatusNone);
  const std::lock_guard lock(mutex);
  const std::shared_ptr<Capture> capture = capture_of(stream);
  if (!capture) return answer(state, cudaStreamCaptureStatusNone);
  if (number) *number = capture->number;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capture->graph);
  return answer(state, capture->is_spoilt ? cudaStreamCaptureStatusInvalidated
                                          : cudaStreamCaptureStatusActive);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* state) {
  return cudaStreamGetCaptureInfo(stream, state);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* nodes) {
  return answer(nodes, reinterpret_cast<Graph*>(graph)->size());
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph,
                                          unsigned long long) {
  return answer(instance, static_cast<void*>(new Graph(*reinterpret_cast<Graph*>(graph))));
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t stream) {
  if (const int error = spoil_if([&](Stream one, const Capture&) { return one == stream; }))
    return status(error);
  count(kGraphLaunches);
  for (const auto& issue : *reinterpret_cast<Graph*>(instance)) issue(stream);
  return status();
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  return delete reinterpret_cast<Graph*>(instance), cudaSuccess;
}

}  // extern "C"
