#include "pool/state.h"

#include "base/pending.h"
#include "pool/numa.h"
#include "pool/pool.h"

namespace unimem::pool {
namespace {

void before_fork() {
  State& state = state_unsafe();
  for (const Heap& heap : state.heaps) state.fork.before(heap);
}

void after_fork(bool in_child) {
  State& state = state_unsafe();
  state.fork.after(in_child);
  if (!in_child) return;
  for (Heap& heap : state.heaps) heap.retire_hugetlb_arenas();
}

[[gnu::noinline]] State* new_state() {
  auto* fresh = new State();
  for (c10::DeviceIndex i = 0; i < device_count(); ++i) {
    fresh->heap(i).set_device(i);
    fresh->heap(i).node = preferred_node(i);
  }
  while_forking(Lock::Pool, before_fork, after_fork);
  return fresh;
}

// Released segments die after the unlock. See Note [Mappings die before their bytes].
[[gnu::noinline]] void unlock_and_release(std::vector<Heap>& heaps) {
  std::vector<std::unique_ptr<Segment>> dying;
  for (Heap& heap : heaps) {
    std::move(heap.dying().begin(), heap.dying().end(), std::back_inserter(dying));
    heap.dying().clear();
  }
  ++mapped_segments_released;
  mutex_for(Lock::Pool).unlock();
  for (std::unique_ptr<Segment>& segment : dying) {
    const size_t nbytes = segment->size;
    pending::keep(std::move(segment), nbytes);
  }
}

}  // namespace

[[gnu::noinline]] bool State::is_available(c10::DeviceIndex index, size_t nbytes) {
  size_t committed = 0;
  for (const Heap& any : heaps) committed += any.committed();
  return available(index).admits(nbytes, committed, [&] {
    size_t untouched = 0;
    for (const Heap& any : heaps) {
      any.for_each_segment([&](Segment& segment) { untouched += segment.untouched(); });
    }
    return untouched;
  });
}

State& state_unsafe() {
  static State* const state = new_state();  // Leaked: tensors outlive static destructors.
  return *state;
}

Locked::~Locked() {
  const auto has_dying = [](Heap& heap) { return !heap.dying().empty(); };
  std::vector<Heap>& heaps = (*this)->heaps;
  if (std::any_of(heaps.begin(), heaps.end(), has_dying)) {
    unlock_and_release(heaps);
  } else {
    mutex_for(Lock::Pool).unlock();
  }
}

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

size_t untouched_bytes() {
  const size_t page = base_page_size();
  size_t nbytes = 0;
  for (const Locked pool; const auto& [data, allocation] : pool->live) {
    const ByteRange inside = whole_pages_in(ByteRange::at(data, allocation.block->size), page);
    if (inside.size() < kMiB) continue;  // Each is a question to the kernel.
    nbytes += inside.size() - resident_bytes(const_cast<char*>(inside.begin), inside.size());
  }
  return nbytes;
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
