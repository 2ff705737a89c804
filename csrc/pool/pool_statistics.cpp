#include "pool/pool_statistics.h"

#include "pool/pool_state.h"

namespace unimem::pool {
namespace {

template <typename Visit>
void for_each_stat(c10::DeviceIndex device, Visit visit) {
  const Locked pool;
  DeviceStats& stats = pool->heap(device).stats();
  for (StatArray* array :
       {&stats.allocation, &stats.segment, &stats.inactive_split, &stats.allocated_bytes,
        &stats.reserved_bytes, &stats.inactive_split_bytes, &stats.requested_bytes}) {
    for (auto& stat : *array) visit(stat);
  }
}

}  // namespace

DeviceStats stats(c10::DeviceIndex device) {
  DeviceStats stats = Locked()->heap(device).stats();
  // No block waits on a stream after it is freed, so the active ones are the allocated ones.
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  stats.max_split_size = -1;
  return stats;
}

void reset_peak_stats(c10::DeviceIndex device) {
  for_each_stat(device, [](auto& stat) { stat.reset_peak(); });
}

void reset_accumulated_stats(c10::DeviceIndex device) {
  for_each_stat(device, [](auto& stat) { stat.reset_accumulated(); });
  const Locked pool;
  DeviceStats& stats = pool->heap(device).stats();
  stats.num_alloc_retries = stats.num_ooms = stats.num_device_alloc = stats.num_device_free = 0;
}

std::vector<SegmentSnapshot> snapshot() {
  const Locked pool;
  std::vector<SegmentSnapshot> segments;
  for (c10::DeviceIndex index = 0; index < device_count(); ++index) {
    pool->heap(index).for_each_segment([&](const Segment& segment) {
      segments.push_back(
          {index, reinterpret_cast<uintptr_t>(segment.base), segment.arena.small, {}});
      for (const Block* block = segment.first; block; block = block->next) {
        segments.back().blocks.emplace_back(block->size, block->requested);
      }
    });
  }
  return segments;
}

}  // namespace unimem::pool
