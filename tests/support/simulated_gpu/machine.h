// The simulated GPU as its kernels see it. machine.cpp has the state, and cuda.cpp the CUDA API.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace simulated {

// cudaError_t values.
constexpr int kIllegalAddress = 700, kAssert = 710, kMisalignedAddress = 716;

enum Counter {
  kKernels,
  kWaits,
  kCopiedBytes,
  kRegistrations,
  kUnregistrations,
  kUploaded,
  kDownloaded,
  kTouchedOnHost,  // The bytes of host memory that kernels use in place.
  kUploadedPageable,
  kUploadedBeside,
  kCollectives,
  kGraphLaunches,
  kCounters
};
void count(Counter counter, int64_t amount = 1);
int64_t count_of(Counter counter);
// Counts a copy, and its way over the link if it has one.
void count_copy(const void* to, const void* from, size_t size);
// Counts a kernel's use of some bytes, and the time that it takes.
void count_use(const void* address, size_t size);
// The time that the work which has been submitted takes, by its bytes and the speed of their
// memory.
double milliseconds_of_work();

bool computes();     // Otherwise kernels are only counted.
bool is_discrete();  // Its memory is its own, at addresses that the host cannot follow.
bool is_coherent();  // Otherwise kernels reach only registered host memory, at another address.

// But for the uploads below, all streams are one queue, which makes no progress until the host
// waits or asks. A job returns zero or an error, after which every call fails, as on CUDA.
void submit(std::function<int()> job);
uint64_t submitted();
int wait_until(uint64_t position);
// A GPU that is polled gets on by one job.
bool poll(uint64_t position);
int sticky_error();

// An upload from registered memory on another stream than the default one is as awkward as it may
// be. It `starts` right after the work that its stream has waited for, and `ends` only when the
// default stream waits for that stream.
void submit_upload_beside(size_t size, std::function<int()> starts, std::function<int()> ends);
// So does a collective.
void submit_beside(std::function<int()> ends);
void other_streams_wait_for(uint64_t position);
void wait_for_other_streams();

// While `stream` is being captured, this keeps the job for the graph, and otherwise submits it.
void submit_on(const void* stream, std::function<int()> job);
const void* captured_stream();

enum class Memory { Pageable, Device, Pinned, Registered };
struct Range {
  Memory kind;
  char* host;
  size_t size;
};
// False if it overlaps another.
bool add_range(Range range);
// Its size, or zero if no such range starts there.
size_t remove_range(Memory kind, const void* host);
Range range_at(const void* host_or_device);
void* device_address(const void* host);
// Where the bytes are that a kernel finds at `device`. Null if it may not touch them all.
void* reach(const void* device, size_t size);

}  // namespace simulated
