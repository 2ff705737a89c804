#include "pool/out_of_memory.h"

#include <sys/resource.h>

#include "pool/system_memory.h"

namespace unimem {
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

std::string limit_and_remedy(size_t nbytes, PagePolicy policy, const Heap& heap, size_t room) {
  if (heap.refusal() == Refusal::Fraction) {
    return c10::str("The limit is ", format_size(heap.limit),
                    ", from set_per_process_memory_fraction. Raise it, or free some tensors.");
  }
  if (heap.refusal() == Refusal::Available) {
    return c10::str(
        "The limit is the memory that the system, its cgroups and any NUMA binding have left: ",
        format_size(room), " of ", format_size(system_memory().total),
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

}  // namespace

std::string describe_out_of_memory(c10::Device device, size_t nbytes, PagePolicy policy,
                                   const Heap& heap, size_t cached, size_t room) {
  return c10::str("unimem is out of memory: tried to allocate ", format_size(nbytes), " on ",
                  device, ", with ", format_size(heap.in_use()),
                  " in use, after dropping a cache of ", format_size(cached), ". ",
                  limit_and_remedy(nbytes, policy, heap, room));
}

}  // namespace unimem
