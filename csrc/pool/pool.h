// The thread-safe front of the caching pool: a heap for each device, and one for pinned memory.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Device.h>
#include <c10/util/FunctionRef.h>

#include <atomic>
#include <optional>
#include <vector>

#include "base/byte_range.h"
#include "pool/mapping_slots.h"

namespace unimem::pool {

// Takes the place of a device index for the heap of pinned CPU tensors.
constexpr c10::DeviceIndex kPinned = -1;

// Throws c10::OutOfMemoryError. Zero bytes give null.
void* allocate(c10::DeviceIndex heap, size_t nbytes, bool for_host = false);
// False, with nothing done, if `data` did not come from allocate().
bool try_free(void* data);
void free(void* data);

// The position in the GPU's queue at which a pinned block was last freed.
inline std::atomic<uint64_t> last_pinned_free{0};

// Waits for a GPU engine first.
void empty_cache();
// Empties the cache if the system could not otherwise give the CPU's allocator so much.
void make_room_for_host(size_t nbytes);

// Maps resident segments for large and for small blocks, which stay until empty_cache().
void reserve(c10::DeviceIndex device, size_t large_bytes, size_t small_bytes);
// Caps the bytes that a device's pool may keep resident.
void set_limit(c10::DeviceIndex device, size_t nbytes);

// The heap whose segments hold `address`, which may point into the middle of a block.
std::optional<c10::DeviceIndex> heap_of(const void* address);

// Calls `visit`, with the lock held, on the segment that holds `address`. False if none does.
bool with_segment(const void* address, c10::function_ref<void(ByteRange, MappingSlots&)> visit);

// Grows before a segment with mappings is unmapped. While it stands, what with_segment() found
// holds.
inline std::atomic<uint64_t> mapped_segments_released{0};

// What the pool holds, as totals and block by block.

// Says whether a tensor on the block's own device holds it, and returns its heap.
c10::DeviceIndex set_on_device(void* block, bool on_device);
// For other bytes, of which the device's tensors held `before` and now hold `after`.
void count_moved(c10::DeviceIndex device, size_t before, size_t after);

// The bytes of large tensors that the system takes for free, since nothing has touched them yet.
size_t untouched_bytes();

c10::CachingDeviceAllocator::DeviceStats stats(c10::DeviceIndex device);
void reset_peak_stats(c10::DeviceIndex device);
void reset_accumulated_stats(c10::DeviceIndex device);

struct SegmentSnapshot {
  c10::DeviceIndex device;
  uintptr_t address;
  bool small;
  std::vector<std::pair<size_t, size_t>> blocks;  // Each one's size, and the bytes requested of it.
};
std::vector<SegmentSnapshot> snapshot();

}  // namespace unimem::pool
