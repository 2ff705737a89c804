// Note [A child gets no hugetlb pages]
// After a fork, a write to a private hugetlb page needs a spare one, and without it the child dies
// of SIGBUS. So those segments are not inherited. The parent copies their blocks to ordinary pages
// before the fork, and the child moves the copies to the same addresses.
#pragma once

#include <cstring>

#include "pool/heap.h"

namespace unimem {

class HugetlbFork {
 public:
  void before(const Heap& heap) {
    heap.for_each_segment([&](const Segment& segment) {
      if (!segment.hugetlb) return;
      char* copy = map_pages(segment.size, PageKind::Normal, kAnyNode);
      if (!copy) return;
      for (const Block* block = segment.first; block; block = block->next) {
        std::memcpy(copy + (block->data - segment.base), block->data, block->requested);
      }
      copies_.push_back({copy, segment.base, segment.size});
    });
  }

  void after(bool in_child) {
    for (const auto& [copy, base, size] : copies_) {
      in_child ? move_pages_to(copy, size, base) : unmap_pages(copy, size);
    }
    copies_.clear();
  }

 private:
  struct Copy {
    char* copy;
    char* base;
    size_t size;
  };
  std::vector<Copy> copies_;
};

}  // namespace unimem
