// The simulated GPU as its kernels see it. machine.cpp has the state, and cuda.cpp the CUDA API.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>

namespace simulated {

// cudaError_t values.
constexpr int kIllegalAddress = 700, kAssert = 710, kMisalignedAddress = 716;

enum Counter { kKernels, kWaits, kCopiedBytes, kRegistrations, kUnregistrations, kCounters };
void count(Counter counter, int64_t amount = 1);

bool computes();     // Otherwise kernels are only counted.
bool is_coherent();  // Otherwise kernels reach only registered host memory, at another address.

// All streams are one queue, which makes no progress until the host waits or asks. A job returns
// zero or an error, after which every call fails, as on CUDA.
void submit(std::function<int()> job);
uint64_t submitted();
int wait_until(uint64_t position);
// A GPU that is polled gets on by one job.
bool poll(uint64_t position);
int sticky_error();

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
