// The pool, as the allocators that torch asks for.
#pragma once

#include <c10/core/Storage.h>

#include "base/scoped.h"
#include "pool/history.h"

namespace unimem {

// Allocates on one device, whichever is current.
c10::Allocator* device_allocator(c10::DeviceIndex index);
c10::Allocator* pinned_allocator();
// Whole pages, outside the pool.
c10::Allocator* page_allocator();
// torch's CPU allocator, except inside a ResultScope.
c10::Allocator* host_allocator();

c10::Allocator* allocator_for(c10::Device device);

// On the CPU they are never the pool's, whatever ResultScope lives.
c10::DataPtr allocate_on(c10::Device device, size_t nbytes);

void register_allocators();

// While one lives, CPU allocations by this thread come from a device's pool. That is how the
// results of CPU kernels are born in unified memory.
class ResultScope {
 public:
  explicit ResultScope(c10::Device device);
  static bool is_active();

 private:
  history::KernelScope recorded_;
  const Scoped<c10::DeviceIndex> device_;
};

}  // namespace unimem
