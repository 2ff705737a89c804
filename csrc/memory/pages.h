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
};

constexpr size_t round_up(size_t value, size_t step) {
  return (value + step - 1) / step * step;
}

size_t base_page_size();
size_t physical_memory();

// The unit in which memory of this kind is mapped and given back.
size_t granule_of(PageKind kind);

// Maps `size` bytes, a multiple of the granule, at a multiple of the granule. Null on failure.
char* map_pages(size_t size, PageKind kind);
void unmap_pages(char* base, size_t size);

// Gives the physical pages back and keeps the addresses. The contents are lost.
void discard_pages(char* base, size_t size);

}  // namespace unimem
