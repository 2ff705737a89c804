// Copies between the host's memory and a GPU's own, through the engine's copy_.
#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>

#include "storage/gpu_blocks.h"

namespace unimem {

// For our own copies, which may run inside another kernel or under a dispatch mode.
class UnseenOps {
  const c10::impl::ForceDispatchKeyGuard no_modes_{c10::default_included_set,
                                                   c10::default_excluded_set};
  const at::AutoDispatchBelowADInplaceOrView below_autograd_;
};

// The `nbytes` of a storage that start at `offset`, as a tensor on the storage's device.
at::Tensor as_bytes(const c10::Storage& storage, size_t offset, size_t nbytes);

// A storage that owns nothing.
c10::Storage borrowed(const void* data, size_t nbytes, c10::Device device);

// Queues the copy. The host's bytes must stay as they are until the queue has passed it. Given an
// event `after` which no kernel uses either side, it overlaps those that were launched since.
void upload(const void* from, const GpuBlock& to, size_t nbytes, c10::Event* after = nullptr);

// A copy of a storage's present values that is made now. The caller tells the audit.
c10::Storage eager_copy(const c10::Storage& source, c10::Device device);

// Waits for the copy. If the values are gone with a lost engine or a fork, the error says so.
void download_now(const GpuBlock& from, void* to, size_t nbytes);

}  // namespace unimem
