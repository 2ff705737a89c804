// What the pool holds, as totals and block by block.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <vector>

namespace unimem::pool {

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
