// The pool, as the allocators that torch asks for.
#pragma once

#include <c10/core/Storage.h>

#include "pool/history.h"

namespace unimem {

// Allocates on one device, whichever is current.
c10::Allocator* device_allocator(c10::DeviceIndex index);
c10::Allocator* pinned_allocator();
// torch's CPU allocator, except inside a ResultScope.
c10::Allocator* host_allocator();

c10::Allocator* allocator_for(c10::Device device);

// Bytes that the host may write at once. See Note [Freed bytes may still be in use].
c10::DataPtr allocate_to_fill(c10::Allocator& allocator, size_t nbytes);

void register_allocators();

// While one lives, CPU allocations by this thread come from a device's pool. That is how the
// results of CPU kernels are born in unified memory.
class ResultScope {
 public:
  explicit ResultScope(c10::Device device);
  ResultScope(const ResultScope&) = delete;
  ResultScope& operator=(const ResultScope&) = delete;
  ~ResultScope();

 private:
  history::KernelScope recorded_;
  c10::DeviceIndex& of_this_thread_;  // Looking it up is a call.
  const c10::DeviceIndex outer_;
};

}  // namespace unimem
