#include "pool/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/syscall.h>
#else
#include <mach/mach.h>
#endif

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <fstream>
#include <vector>

namespace unimem {
namespace {

constexpr int kAccess = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

// See Note [Statics are made before any fork].
const auto kBasePageSize = static_cast<size_t>(sysconf(_SC_PAGESIZE));
const size_t kPhysicalMemory = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * kBasePageSize;
const size_t kTransparentPageSize = [] {
  size_t bytes = 0;
  std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> bytes;
  // Kernels with 64 KiB base pages report 512 MiB, too coarse a unit to cache by.
  return bytes == 0 ? 2 * kMiB : std::min(bytes, 32 * kMiB);
}();

// mmap promises only base-page alignment, so map too much and trim both ends.
char* map_aligned(size_t size, size_t alignment) {
  const size_t padded = size + alignment - base_page_size();
  void* mapped = mmap(nullptr, padded, kAccess, kAnonymous, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<uintptr_t>(mapped);
  const size_t head = round_up(address, alignment) - address;
  char* base = static_cast<char*>(mapped) + head;
  if (head > 0) munmap(mapped, head);
  if (padded > head + size) munmap(base + size, padded - head - size);
  return base;
}

#ifdef __linux__
// Containers often forbid this, and the pages are then wherever the kernel puts them.
void prefer_node(char* base, size_t size, int node) {
  constexpr int kPreferred = 1;
  if (node == kAnyNode) return;
  uint64_t nodes[kMostNodes / 64] = {};
  nodes[node / 64] = uint64_t{1} << node % 64;
  syscall(SYS_mbind, base, size, kPreferred, nodes, /*maxnode=*/kMostNodes + 1, /*flags=*/0);
}

// Without MAP_NORESERVE, and populated now: a page that is missing at the first touch is a SIGBUS.
char* map_hugetlb(size_t size, size_t page, int node) {
  constexpr int kPopulateWrite = 23;
  const int flags = kAnonymous | MAP_HUGETLB | (__builtin_ctzl(page) << MAP_HUGE_SHIFT);
  void* base = mmap(nullptr, size, kAccess, flags, -1, 0);
  if (base == MAP_FAILED) return nullptr;
  madvise(base, size, MADV_DONTFORK);  // See Note [A child gets no hugetlb pages].
  prefer_node(static_cast<char*>(base), size, node);
  // Before Linux 5.14, which gives EINVAL, the reservation has to do.
  if (madvise(base, size, kPopulateWrite) == 0 || errno == EINVAL) return static_cast<char*>(base);
  munmap(base, size);
  return nullptr;
}
#endif

}  // namespace

size_t base_page_size() {
  return kBasePageSize;
}

size_t physical_memory() {
  return kPhysicalMemory;
}

size_t room_under_rlimits() {
  rlimit space{}, data{};
  getrlimit(RLIMIT_AS, &space);
  getrlimit(RLIMIT_DATA, &data);
  if (space.rlim_cur == RLIM_INFINITY && data.rlim_cur == RLIM_INFINITY) return SIZE_MAX;
  const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC);
  if (file < 0) return SIZE_MAX;
  char text[256] = {};
  size_t all_pages = 0, data_pages = 0;
  if (read(file, text, sizeof(text) - 1) > 0) {
    std::sscanf(text, "%zu %*s %*s %*s %*s %zu", &all_pages, &data_pages);
  }
  close(file);
  const auto room = [](size_t limit, size_t pages) {
    return limit - std::min(limit, pages * kBasePageSize);
  };
  return std::min(room(space.rlim_cur, all_pages), room(data.rlim_cur, data_pages));
}

size_t granule_of(PageKind kind) {
  if (is_hugetlb(kind)) return kind == PageKind::Huge2M ? 2 * kMiB : kGiB;
  return kind == PageKind::Normal ? 64 * kKiB : kTransparentPageSize;
}

char* map_pages(size_t size, PageKind kind, [[maybe_unused]] int node) {
#ifdef __linux__
  if (is_hugetlb(kind)) return map_hugetlb(size, granule_of(kind), node);
  char* base = map_aligned(size, granule_of(kind));
  if (!base) return nullptr;
  // The advice only takes effect before the first touch. Refusing it is harmless.
  madvise(base, size, kind == PageKind::Normal ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  prefer_node(base, size, node);
  return base;
#else
  return is_hugetlb(kind) ? nullptr : map_aligned(size, granule_of(kind));
#endif
}

bool move_pages_to(char* base, size_t size, char* target) {
#ifdef __linux__
  return mremap(base, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, target) != MAP_FAILED;
#else
  auto address = reinterpret_cast<vm_address_t>(target);
  vm_prot_t now = 0, most = 0;
  return vm_remap(mach_task_self(), &address, size, 0, VM_FLAGS_FIXED | VM_FLAGS_OVERWRITE,
                  mach_task_self(), reinterpret_cast<vm_address_t>(base), /*copy=*/false, &now,
                  &most, VM_INHERIT_COPY) == KERN_SUCCESS &&
         munmap(base, size) == 0;
#endif
}

size_t resident_bytes(char* base, size_t size) {
#ifdef __linux__
  std::vector<unsigned char> pages(size / base_page_size());
#else
  std::vector<char> pages(size / base_page_size());
#endif
  if (mincore(base, size, pages.data()) != 0) return size;
  return base_page_size() *
         std::count_if(pages.begin(), pages.end(), [](int page) { return page & 1; });
}

void unmap_pages(char* base, size_t size) {
  munmap(base, size);
}

void discard_pages(char* base, size_t size) {
#ifdef __linux__
  madvise(base, size, MADV_DONTNEED);
#else
  madvise(base, size, MADV_FREE);
#endif
}

}  // namespace unimem
