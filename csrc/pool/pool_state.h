// What the pool keeps, and the lock around it.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "base/locks.h"
#include "pool/devices.h"
#include "pool/headroom.h"
#include "pool/heap.h"
#include "pool/hugetlb_fork.h"
#include "pool/pool.h"

namespace unimem::pool {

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

  // Whether the system has room for a heap to commit so many more bytes.
  bool has_room(c10::DeviceIndex index, size_t nbytes);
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
