#include "memory/pool.h"

#include <c10/util/flat_hash_map.h>

#include "memory/devices.h"
#include "memory/heap.h"
#include "memory/locks.h"

namespace unimem::pool {
namespace {

using c10::CachingAllocator::format_size;

struct Allocation {
  Block* block;
  c10::DeviceIndex heap;
};

struct State {
  std::vector<Heap> heaps = std::vector<Heap>(device_count() + 1);
  // A DataPtr's context has to be the data pointer itself, for oneDNN and for copy-on-write,
  // so a block is found again by its address.
  ska::flat_hash_map<void*, Allocation> live;

  Heap& heap(c10::DeviceIndex index) { return heaps[index - kPinned]; }
};

// The pool's state, for as long as the lock is held.
class Locked {
 public:
  Locked() { mutex_for(Lock::Pool).lock(); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked() {
    std::vector<std::unique_ptr<Segment>> dying;
    for (Heap& heap : (*this)->heaps) {
      std::move(heap.dying().begin(), heap.dying().end(), std::back_inserter(dying));
      heap.dying().clear();
    }
    mutex_for(Lock::Pool).unlock();
  }

  State* operator->() const {
    static State* const state = new State();  // Leaked: tensors outlive static destructors.
    return state;
  }
};

c10::Device device_of(c10::DeviceIndex heap) {
  return heap == kPinned ? c10::Device(c10::kCPU) : c10::Device(kUnimem, heap);
}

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

void* allocate(c10::DeviceIndex index, size_t nbytes) {
  if (nbytes == 0) return nullptr;
  Block* block = nullptr;
  size_t in_use = 0, reserved = 0;
  {
    const Locked pool;
    Heap& heap = pool->heap(index);
    block = heap.allocate(nbytes);
    if (block) {
      pool->live.emplace(block->data, Allocation{block, index});
    } else {
      ++heap.stats().num_ooms;
    }
    in_use = heap.in_use();
    reserved = heap.reserved();
  }
  if (!block) {
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(nbytes), in_use, reserved,
                                     device_of(index));
    TORCH_CHECK_WITH(OutOfMemoryError, false, "unimem is out of memory: tried to allocate ",
                     format_size(nbytes), " on ", device_of(index), " with ", format_size(in_use),
                     " in use. Free some tensors, or work on smaller ones.");
  }
  c10::reportMemoryUsageToProfiler(block->data, static_cast<int64_t>(block->size), in_use, reserved,
                                   device_of(index));
  return block->data;
}

bool try_free(void* data) {
  c10::DeviceIndex index = 0;
  size_t size = 0, in_use = 0, reserved = 0;
  {
    const Locked pool;
    const auto found = pool->live.find(data);
    if (found == pool->live.end()) return false;
    Block* block = found->second.block;
    index = found->second.heap;
    size = block->size;
    pool->live.erase(found);
    Heap& heap = pool->heap(index);
    heap.free(block);
    in_use = heap.in_use();
    reserved = heap.reserved();
  }
  c10::reportMemoryUsageToProfiler(data, -static_cast<int64_t>(size), in_use, reserved,
                                   device_of(index));
  return true;
}

void free(void* data) {
  TORCH_INTERNAL_ASSERT(!data || try_free(data), "freed a block that the pool does not hold");
}

void empty_cache() {
  const Locked pool;
  for (Heap& heap : pool->heaps) heap.empty_cache();
}

std::optional<c10::DeviceIndex> heap_of(const void* address) {
  const Locked pool;
  for (c10::DeviceIndex index = kPinned; index < device_count(); ++index) {
    if (pool->heap(index).segment_at(address)) return index;
  }
  return std::nullopt;
}

bool with_segment(const void* address, c10::function_ref<void(Extent, Attachments&)> visit) {
  const Locked pool;
  for (const Heap& heap : pool->heaps) {
    if (Segment* segment = heap.segment_at(address)) {
      visit({segment->base, segment->base + segment->size}, segment->attachments);
      return true;
    }
  }
  return false;
}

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

}  // namespace unimem::pool
