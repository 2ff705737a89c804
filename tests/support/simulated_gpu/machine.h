// The simulated GPU's kind, its memory and its counters.
#pragma once

#include <cstddef>
#include <cstdint>

namespace simulated {

// cudaError_t values, which are CUresult values too.
constexpr int kInvalidValue = 1, kOutOfMemory = 2, kIllegalAddress = 700, kAssert = 710,
              kMisalignedAddress = 716;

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
  kScratch,  // The bytes that convolutions were given.
  kStaged,   // The bytes of pageable uploads that the simulator is holding now.
  kDownloadedBeside,
  kCounters
};
void count(Counter counter, int64_t amount = 1);
// Counts a copy, and its way over the link if it has one.
void count_copy(const void* to, const void* from, size_t size);
// Counts a kernel's use of some bytes, and the time that it takes.
void count_use(const void* address, size_t size);
// The time that the work which has been submitted takes, by its bytes and the speed of their
// memory.
double milliseconds_of_work();

bool is_set(const char* variable, const char* value);
bool computes();     // Otherwise kernels are only counted.
bool is_discrete();  // Its memory is its own, at addresses that the host cannot follow.
bool is_coherent();  // Otherwise kernels reach only registered host memory.
bool is_hopper();  // It is an sm_90 with cuDNN, and finds registered memory at the host's address.

// The GPU's own memory, of which the driver needs some too.
size_t total_memory();
size_t free_memory();
bool take_memory(size_t size);
void give_memory_back(size_t size);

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
// Whether some of the bytes are in a range that does not hold them all.
bool crosses_an_edge(const void* host_or_device, size_t size);
void* device_address(const void* host);
char* host_address(const void* host_or_device);
// Where the bytes are that a kernel finds at `device`. Null if it may not touch them all.
void* reach(const void* device, size_t size);

}  // namespace simulated
