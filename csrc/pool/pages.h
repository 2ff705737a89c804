// Anonymous memory from the operating system.
#pragma once

#include <cstddef>

namespace unimem {

constexpr size_t kKiB = size_t{1} << 10;
constexpr size_t kMiB = size_t{1} << 20;
constexpr size_t kGiB = size_t{1} << 30;

enum class PageKind {
  Normal,
  Transparent,  // Huge where the kernel can supply them, normal otherwise.
  Huge2M,       // These two are hugetlb pages, which an administrator has to set aside.
  Huge1G,
};
constexpr int kPageKinds = 4;
constexpr int kAnyNode = -1;
constexpr size_t kMostNodes = 1024;  // Linux's limit.

constexpr bool is_hugetlb(PageKind kind) {
  return kind == PageKind::Huge2M || kind == PageKind::Huge1G;
}

constexpr size_t round_up(size_t value, size_t step) {
  return (value + step - 1) / step * step;
}

size_t base_page_size();
size_t physical_memory();
// How much more RLIMIT_AS and RLIMIT_DATA let the process map, or SIZE_MAX. It allocates nothing.
size_t room_under_rlimits();

// The unit in which memory of this kind is mapped and given back.
size_t granule_of(PageKind kind);

// Maps `size` bytes, a multiple of the granule, at a multiple of the granule. Null on failure.
// They prefer a NUMA node where the system allows it. hugetlb pages are resident at once.
char* map_pages(size_t size, PageKind kind, int node);
void unmap_pages(char* base, size_t size);

// Gives the physical pages back and keeps the addresses. The contents are lost.
void discard_pages(char* base, size_t size);

// Gives mapped pages another address, in one step and in place of what was there.
bool move_pages_to(char* base, size_t size, char* target);

// How many of these mapped bytes are in physical memory.
size_t resident_bytes(char* base, size_t size);

}  // namespace unimem
