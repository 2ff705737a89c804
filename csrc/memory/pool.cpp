#include "memory/pool.h"

#include <c10/util/flat_hash_map.h>

#include "memory/devices.h"
#include "memory/headroom.h"
#include "memory/heap.h"
#include "memory/hugetlb_fork.h"
#include "memory/locks.h"
#include "memory/out_of_memory.h"

namespace unimem::pool {
namespace {

struct Allocation {
  Block* block;
  c10::DeviceIndex heap;
};

struct State {
  std::vector<Heap> heaps = std::vector<Heap>(device_count() + 1);
  // A DataPtr's context has to be the data pointer itself, for oneDNN and for copy-on-write,
  // so a block is found again by its address.
  ska::flat_hash_map<void*, Allocation> live;

  std::vector<Headroom> headrooms = std::vector<Headroom>(heaps.size());
  HugetlbFork fork;

  Heap& heap(c10::DeviceIndex index) { return heaps[index - kPinned]; }
  Headroom& headroom(c10::DeviceIndex index) { return headrooms[index - kPinned]; }

  bool has_room(c10::DeviceIndex index, size_t nbytes) {
    size_t committed = 0;
    for (const Heap& any : heaps) committed += any.committed();
    return headroom(index).admits(nbytes, heap(index).node, committed, [&] {
      size_t untouched = 0;
      for (const Heap& any : heaps) {
        any.for_each_segment([&](Segment& segment) { untouched += segment.untouched(); });
      }
      return untouched;
    });
  }
};

std::atomic<void (*)()> let_go_of_held{[] {}};

State& state();

void before_fork() {
  for (const Heap& heap : state().heaps) state().fork.before(heap);
}

void after_fork(bool in_child) {
  state().fork.after(in_child);
  if (!in_child) return;
  for (Heap& heap : state().heaps) heap.retire_hugetlb_arenas();
}

State& state() {
  static State* const state = [] {
    auto* fresh = new State();  // Leaked: tensors outlive static destructors.
    for (c10::DeviceIndex i = 0; i < device_count(); ++i) fresh->heap(i).node = node_of(i);
    while_forking(before_fork, after_fork);
    return fresh;
  }();
  return *state;
}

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

  State* operator->() const { return &state(); }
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

// Calls `attempt` with the lock held. If that fails, drops every cache and calls it again.
template <typename Attempt>
void or_out_of_memory(c10::DeviceIndex index, size_t nbytes, const Attempt& attempt) {
  const PagePolicy policy = flags::pages;
  const auto has_room = [&](size_t added) { return state().has_room(index, added); };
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
    if (block) state().live.emplace(block->data, Allocation{block, index});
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

void when_short(void (*let_go)()) {
  let_go_of_held = let_go;
}

void empty_cache() {
  let_go_of_held.load()();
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
