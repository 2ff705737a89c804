#include "pool/pool.h"

#include <sys/resource.h>

#include "base/left_in_parent.h"
#include "base/pending.h"
#include "pool/devices.h"
#include "pool/history.h"
#include "pool/state.h"
#include "pool/system_memory.h"

namespace unimem::pool {
namespace {

using c10::CachingAllocator::format_size;

std::string lack_of_hugetlb_pages([[maybe_unused]] size_t nbytes, [[maybe_unused]] size_t page) {
#ifdef __linux__
  return c10::str("The limit is the system's free hugetlb pages of ", format_size(page),
                  ", of which this needs ", (nbytes - 1) / page + 1,
                  ". Reserve more, as root, with `echo COUNT > /sys/kernel/mm/hugepages/hugepages-",
                  page / kKiB, "kB/nr_hugepages`, or set pages=\"huge_first\".");
#else
  return "macOS has only base pages. Set pages=\"huge_first\" or \"normal_only\".";
#endif
}

std::string limit_and_remedy(size_t nbytes, PagePolicy policy, const Heap& heap, size_t available) {
  if (heap.refusal() == Refusal::Fraction) {
    return c10::str("The limit is ", format_size(heap.limit),
                    ", from set_per_process_memory_fraction. Raise it, or free some tensors.");
  }
  if (heap.refusal() == Refusal::Available) {
    return c10::str(
        "The limit is the memory that the system, its cgroups and any NUMA binding have left: ",
        format_size(available), " of ", format_size(system_memory().total),
        ". Free some tensors, or work on smaller ones.");
  }
  if (policy == PagePolicy::HugeOnly) return lack_of_hugetlb_pages(nbytes, 2 * kMiB);
  if (policy == PagePolicy::Huge1GOnly) return lack_of_hugetlb_pages(nbytes, kGiB);
  if (rlimit space{}; getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY) {
    return c10::str(
        "The limit is ", format_size(space.rlim_cur),
        " of address space (RLIMIT_AS). Raise it with `ulimit -v`, or free some tensors.");
  }
  return "The limit is the system's, which refused the mapping. Free some tensors, or see "
         "RLIMIT_DATA, vm.overcommit_memory and vm.max_map_count.";
}

// `cached` is what the cache held before it was dropped.
[[gnu::noinline]] std::string describe_out_of_memory(c10::Device device, size_t nbytes,
                                                     PagePolicy policy, const Heap& heap,
                                                     size_t cached, size_t available) {
  // Libraries that search for a batch size know the error by " out of memory." and the GPU's name.
  const c10::DeviceType meant = flags::stands_for;
  const std::string alias = meant == kUnimem ? "" : " (" + c10::DeviceTypeName(meant) + ")";
  return c10::str("unimem", alias, " is out of memory. It tried to allocate ", format_size(nbytes),
                  " on ", device, ", with ", format_size(heap.allocated()),
                  " in use, after dropping a cache of ", format_size(cached), ". ",
                  limit_and_remedy(nbytes, policy, heap, available));
}

c10::Device device_of(c10::DeviceIndex heap) {
  return heap == kPinned ? c10::Device(c10::kCPU) : c10::Device(kUnimem, heap);
}

// Gathers the stack before the pool is locked, and records the event while it is.
class Recorded {
 public:
  explicit Recorded(history::Action action) : action_(action) {
    if (on_) stack_ = history::stack_for(action);
  }

  void note(c10::DeviceIndex heap, const Block& block) {
    if (on_)
      history::note(
          {action_, heap, reinterpret_cast<uintptr_t>(block.data), block.requested, stack_});
  }

 private:
  const bool on_ = history::is_recording.load(std::memory_order_relaxed);
  const history::Action action_;
  history::Stack stack_;
};

// Calls `attempt` with the lock held. If that fails, drops every cache and calls it again.
template <typename Attempt>
void or_out_of_memory(c10::DeviceIndex index, size_t nbytes, const Attempt& attempt) {
  const PagePolicy policy = flags::pages;
  const auto is_available = [&](size_t added) { return state_unsafe().is_available(index, added); };
  size_t cached = 0;
  {
    const Locked pool;
    Heap& heap = pool->heap(index);
    if (attempt(heap, policy, is_available)) return;
    ++heap.stats().num_alloc_retries;
    cached = heap.committed() - heap.in_use();
  }
  empty_cache();
  std::string message;
  size_t in_use = 0, reserved = 0, available = 0;
  {
    const Locked pool;
    Heap& heap = pool->heap(index);
    if (attempt(heap, policy, is_available)) return;
    ++heap.stats().num_ooms;
    available = pool->available(index).bytes();
    message = describe_out_of_memory(device_of(index), nbytes, policy, heap, cached, available);
    in_use = heap.allocated();
    reserved = heap.reserved();
  }
  if (history::is_recording) {
    constexpr auto action = history::Action::OutOfMemory;
    history::note({action, index, /*address=*/0, nbytes, history::stack_for(action), available});
  }
  c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(nbytes), in_use, reserved,
                                   device_of(index));
  TORCH_CHECK_WITH(OutOfMemoryError, false, message);
}

}  // namespace

[[gnu::flatten]] void* allocate(c10::DeviceIndex index, size_t nbytes, bool for_host) {
  if (nbytes == 0) return nullptr;
  Recorded recorded(history::Action::Alloc);
  Block* block = nullptr;
  size_t in_use = 0, reserved = 0;
  or_out_of_memory(index, nbytes,
                   [&](Heap& heap, PagePolicy policy, Heap::IsAvailable is_available) {
                     block = heap.allocate(nbytes, policy, is_available);
                     if (!block) return false;
                     block->for_host = for_host;
                     state_unsafe().live.emplace(block->data, Allocation{block, index});
                     recorded.note(index, *block);
                     in_use = heap.allocated();
                     reserved = heap.reserved();
                     return true;
                   });
  c10::reportMemoryUsageToProfiler(block->data, static_cast<int64_t>(block->size), in_use, reserved,
                                   device_of(index));
  return block->data;
}

[[gnu::flatten]] bool try_free(void* data) {
  Recorded recorded(history::Action::Free);
  c10::DeviceIndex index = 0;
  size_t size = 0, in_use = 0, reserved = 0;
  {
    const Locked pool;
    const auto found = pool->live.find(data);
    if (found == pool->live.end()) return false;
    if (is_left_in_parent(data)) [[unlikely]]
      return true;
    Block* block = found->second.block;
    index = found->second.heap;
    if (index == kPinned && !pending::is_retiring) last_pinned_free = pending::queued.load();
    size = block->size;
    pool->live.erase(found);
    Heap& heap = pool->heap(index);
    recorded.note(index, *block);
    heap.free(block);
    in_use = heap.allocated();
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
  for (AvailableMemory& available : pool->available_by_heap) available.look_again();
}

void make_room_for_host(size_t nbytes) {
  {
    const Locked pool;
    const auto has_cache = [](const Heap& heap) { return heap.committed() > heap.in_use() + kMiB; };
    if (std::ranges::none_of(pool->heaps, has_cache) || pool->is_available(kPinned, nbytes)) return;
  }
  empty_cache();
}

c10::DeviceIndex set_on_device(void* block, bool on_device) {
  const Locked pool;
  const Allocation& found = pool->live.at(block);
  if (found.heap != kPinned) pool->heap(found.heap).set_on_device(*found.block, on_device);
  return found.heap;
}

void count_moved(c10::DeviceIndex device, size_t before, size_t after) {
  Locked()->heap(device).count_moved(before, after);
}

void reserve(c10::DeviceIndex device, size_t large_bytes, size_t small_bytes) {
  or_out_of_memory(device, large_bytes + small_bytes,
                   [&](Heap& heap, PagePolicy policy, Heap::IsAvailable is_available) {
                     return (large_bytes == 0 ||
                             heap.reserve(large_bytes, /*small=*/false, policy, is_available)) &&
                            (small_bytes == 0 ||
                             heap.reserve(small_bytes, /*small=*/true, policy, is_available));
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

bool with_segment(const void* address, c10::function_ref<void(ByteRange, MappingSlots&)> visit) {
  const Locked pool;
  for (const Heap& heap : pool->heaps) {
    if (Segment* segment = heap.segment_at(address)) {
      visit({segment->base, segment->base + segment->size}, segment->mappings);
      return true;
    }
  }
  return false;
}

}  // namespace unimem::pool
