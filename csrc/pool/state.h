// What the pool keeps, and the lock around it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <cstring>

#include "base/locks.h"
#include "pool/devices.h"
#include "pool/heap.h"
#include "pool/pool.h"
#include "pool/system_memory.h"

namespace unimem::pool {

// Note [A child gets no hugetlb pages]
// After a fork, a write to a private hugetlb page needs a spare one, and without it the child dies
// of SIGBUS. So those segments are not inherited. The parent copies their blocks to ordinary pages
// before the fork, and the child moves the copies to the same addresses.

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
      if (!in_child || !move_pages_to(copy, size, base)) unmap_pages(copy, size);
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

struct Allocation {
  Block* block;
  c10::DeviceIndex heap;
};

struct State {
  std::vector<Heap> heaps = std::vector<Heap>(device_count() + 1);
  // A DataPtr's context has to be the data pointer itself, for oneDNN, so a block is found again by
  // its address.
  ska::flat_hash_map<void*, Allocation> live;

  std::vector<AvailableMemory> available_by_heap = std::vector<AvailableMemory>(heaps.size());
  HugetlbFork fork;

  Heap& heap(c10::DeviceIndex index) { return heaps[index - kPinned]; }
  AvailableMemory& available(c10::DeviceIndex index) { return available_by_heap[index - kPinned]; }

  // Whether so many more bytes are available for a heap to commit.
  bool is_available(c10::DeviceIndex index, size_t nbytes);
};

// For code that runs while its caller holds Lock::Pool.
State& state_unsafe();

// The pool's state, for as long as the lock is held.
class Locked {
 public:
  Locked() { mutex_for(Lock::Pool).lock(); }
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;
  ~Locked();

  State* operator->() const { return &state_unsafe(); }
};

}  // namespace unimem::pool
