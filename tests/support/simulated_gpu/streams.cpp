// CUDA's streams and events, and the copies that are queued on them.
#include <cstring>
#include <memory>
#include <utility>

#include "graphs.h"
#include "launches.h"
#include "machine.h"
#include "status.h"

using namespace simulated;

namespace {

constexpr size_t kLargestCountedOnly = 4096;  // Larger copies are skipped where nothing computes.
constexpr size_t kLargestStaged = 64 << 10;   // A larger upload of pageable memory may wait.

// torch follows a blocking copy by a wait for its stream. With the copy's own, that counts as one.
thread_local Clock end_of_awaited_copy;

cudaError_t wait_for(const Clock& point, int refusal, bool is_counted = true) {
  if (refusal) return status(refusal);
  count(kWaits, is_counted);
  return status(run_until(point));
}

cudaError_t query(const Clock& point, int refusal) {
  if (refusal) return status(refusal);
  return poll(point) ? status() : cudaErrorNotReady;
}

Event& event_of(cudaEvent_t handle) {
  return *reinterpret_cast<Event*>(handle);
}

// A driver has a small buffer for these. Here each is kept whole until its copy has run.
struct Staged : std::vector<char> {
  Staged(const char* bytes, size_t size) : vector(bytes, bytes + size) { count(kStaged, size); }
  ~Staged() { count(kStaged, -static_cast<int64_t>(size())); }
};

// A staged source is read now.
Job copying(void* to, const void* from, size_t size, cudaMemcpyKind kind, bool is_staged) {
  if (!computes() && size > kLargestCountedOnly) return {};
  const auto* bytes = static_cast<const char*>(from);
  const auto run = [=, staged = std::make_shared<Staged>(bytes, is_staged ? size : 0)] {
    const auto find = [&](const void* side, bool is_hosts) {
      return is_hosts ? const_cast<void*>(side) : reach(side, size);
    };
    void* target = find(to, kind == cudaMemcpyDeviceToHost);
    const void* source = is_staged ? staged->data() : find(from, kind == cudaMemcpyHostToDevice);
    if (!target || !source) return kIllegalAddress;
    std::memmove(target, source, size);
    return 0;
  };
  return {run, {{to, size, true}, {from, is_staged ? 0 : size, false}}};
}

void issue_copy(Stream stream, void* to, const void* from, size_t size, cudaMemcpyKind kind,
                bool is_staged) {
  count_copy(to, from, size);
  const Memory source = range_at(from).kind;
  const bool is_pinned = source == Memory::Registered || source == Memory::Pinned;
  if (is_pinned && range_at(to).kind == Memory::Device && is_beside_a_kernel(stream))
    count(kUploadedBeside, size);
  if (const Memory target = range_at(to).kind;
      source == Memory::Device && target != Memory::Device && target != Memory::Pageable &&
      is_beside_a_kernel(stream))
    count(kDownloadedBeside, size);
  Job job = copying(to, from, size, kind, is_staged);
  if (kind != cudaMemcpyDeviceToDevice) return submit(stream, std::move(job));
  static Kernel& within_the_gpu = kernel_named("Memcpy DtoD");  // It is a launch like any other.
  launch(stream, within_the_gpu, std::move(job));
}

}  // namespace

extern "C" {

// ---- Streams
cudaError_t cudaDeviceSynchronize() {
  return wait_for(end_of_all(), allow_wait_for_the_device());
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Clock end = end_of(stream);
  return wait_for(end, allow_wait_for(stream), std::exchange(end_of_awaited_copy, {}) != end);
}
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return query(end_of(stream), allow_wait_for(stream));
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  return answer(highest, -5);
}
// Like torch's, no stream waits for the default one of its own accord.
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, static_cast<void*>(new char));
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t handle, unsigned) {
  const Event& event = event_of(handle);
  if (event.capture || is_capturing(stream)) return status(wait_in_capture(stream, event));
  return make_wait(stream, event.point), status();
}

// ---- Events
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, static_cast<void*>(new Event()));
}
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (is_capturing(stream)) return status(record_in_capture(event_of(event), stream));
  submit(stream, {});
  event_of(event) = {end_of(stream), milliseconds_of_work()};
  return status();
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return query(event_of(event).point, allow_wait_for(event_of(event)));
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return wait_for(event_of(event).point, allow_wait_for(event_of(event)));
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  for (const cudaEvent_t event : {start, end}) {
    if (const cudaError_t error = cudaEventQuery(event)) return error;
  }
  return answer(milliseconds, event_of(end).milliseconds - event_of(start).milliseconds);
}

// ---- Copies
// A pageable source is read at once. A pageable target, or any copy within the host's memory, is
// done when the call returns. A large pageable upload counts as a wait, but the driver only may
// wait, so no queued work is done by it.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  if (size == 0) return status();
  if (crosses_an_edge(to, size) || crosses_an_edge(from, size)) return status(kInvalidValue);
  if (is_capturing(stream)) {
    return status(add_node(stream, [=](Stream replaying) {
      issue_copy(replaying, to, from, size, kind, /*is_staged=*/false);
    }));
  }
  const Memory target = range_at(to).kind, source = range_at(from).kind;
  const bool is_staged = kind == cudaMemcpyHostToDevice && source == Memory::Pageable;
  const bool is_synchronous =
      target == Memory::Pageable || (target != Memory::Device && source != Memory::Device);
  issue_copy(stream, to, from, size, kind, is_staged);
  if (is_synchronous || (is_staged && size > kLargestStaged)) {
    count(kWaits);
    end_of_awaited_copy = end_of(stream);
  }
  return is_synchronous ? status(run_until(end_of(stream))) : status();
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  const cudaError_t error = cudaMemcpyAsync(to, from, size, kind, nullptr);
  return error ? error : cudaStreamSynchronize(nullptr);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  const auto run = [=] {
    void* target = reach(to, size);
    if (target && (computes() || size <= kLargestCountedOnly)) std::memset(target, value, size);
    return target ? 0 : kIllegalAddress;
  };
  static Kernel& kernel = kernel_named("Memset");
  return status(launch(stream, kernel, {run, {{to, size, true}}}));
}

}  // extern "C"
