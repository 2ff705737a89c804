#include "pool/pool.h"

#include "base/pending.h"
#include "pool/devices.h"
#include "pool/out_of_memory.h"
#include "pool/pool_state.h"

namespace unimem::pool {
namespace {

c10::Device device_of(c10::DeviceIndex heap) {
  return heap == kPinned ? c10::Device(c10::kCPU) : c10::Device(kUnimem, heap);
}

// Calls `attempt` with the lock held. If that fails, drops every cache and calls it again.
template <typename Attempt>
void or_out_of_memory(c10::DeviceIndex index, size_t nbytes, const Attempt& attempt) {
  const PagePolicy policy = flags::pages;
  const auto has_room = [&](size_t added) { return state_unsafe().has_room(index, added); };
  size_t cached = 0;
  {
    const Locked pool;
    Heap& heap = pool->heap(index);
    if (attempt(heap, policy, has_room)) return;
    ++heap.stats().num_alloc_retries;
    cached = heap.committed() - heap.in_use();
  }
  empty_cache();
  std::string message;
  size_t in_use = 0, reserved = 0;
  {
    const Locked pool;
    Heap& heap = pool->heap(index);
    if (attempt(heap, policy, has_room)) return;
    ++heap.stats().num_ooms;
    message = describe_out_of_memory(device_of(index), nbytes, policy, heap, cached,
                                     pool->headroom(index).room());
    in_use = heap.in_use();
    reserved = heap.reserved();
  }
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(nbytes), in_use, reserved,
                                   device_of(index));
  TORCH_CHECK_WITH(OutOfMemoryError, false, message);
}

}  // namespace

void* allocate(c10::DeviceIndex index, size_t nbytes) {
  if (nbytes == 0) return nullptr;
  Block* block = nullptr;
  size_t in_use = 0, reserved = 0;
  or_out_of_memory(index, nbytes, [&](Heap& heap, PagePolicy policy, Heap::HasRoom has_room) {
    block = heap.allocate(nbytes, policy, has_room);
    if (block) state_unsafe().live.emplace(block->data, Allocation{block, index});
    in_use = heap.in_use();
    reserved = heap.reserved();
    return block != nullptr;
  });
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
  pending::wait();
  const Locked pool;
  for (Heap& heap : pool->heaps) heap.empty_cache();
  for (Headroom& headroom : pool->headrooms) headroom.look_again();
}

void reserve(c10::DeviceIndex device, size_t large_bytes, size_t small_bytes) {
  or_out_of_memory(
      device, large_bytes + small_bytes,
      [&](Heap& heap, PagePolicy policy, Heap::HasRoom has_room) {
        return (large_bytes == 0 || heap.reserve(large_bytes, /*small=*/false, policy, has_room)) &&
               (small_bytes == 0 || heap.reserve(small_bytes, /*small=*/true, policy, has_room));
      });
}

void set_limit(c10::DeviceIndex device, size_t nbytes) {
  const Locked pool;
  Heap& heap = pool->heap(device);
  heap.limit = nbytes;
  if (heap.committed() > nbytes) heap.empty_cache();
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

}  // namespace unimem::pool
