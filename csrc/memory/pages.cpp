#include "memory/pages.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>

namespace unimem {
namespace {

constexpr int kAccess = PROT_READ | PROT_WRITE;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS;

size_t transparent_page_size() {
  static const size_t size = [] {
    size_t bytes = 0;
    std::ifstream("/sys/kernel/mm/transparent_hugepage/hpage_pmd_size") >> bytes;
    // Kernels with 64 KiB base pages report 512 MiB, too coarse a unit to cache by.
    return bytes == 0 ? 2 * kMiB : std::min(bytes, 32 * kMiB);
  }();
  return size;
}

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

}  // namespace

size_t base_page_size() {
  static const auto size = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return size;
}

size_t physical_memory() {
  static const size_t size = static_cast<size_t>(sysconf(_SC_PHYS_PAGES)) * base_page_size();
  return size;
}

size_t granule_of(PageKind kind) {
  return kind == PageKind::Normal ? 64 * kKiB : transparent_page_size();
}

char* map_pages(size_t size, PageKind kind) {
  char* base = map_aligned(size, granule_of(kind));
#ifdef __linux__
  // The advice only takes effect before the first touch. Refusing it is harmless.
  if (base) madvise(base, size, kind == PageKind::Normal ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
#endif
  return base;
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
