// Copies between the host's memory and a GPU's own, through the engine's copy_.
//
// Note [A copy waits only for its mark]
// While the GPU is short of room, each op leaves a mark in the engine's stream, and a block that
// has become idle notes the next one. A copy to or from it runs on a second stream, behind that
// mark. The host is ahead of the GPU, so the copy starts as early as it can, beside the kernels
// since. Later kernels wait for it, and the host does not. That one stream keeps all such copies in
// order.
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

// The number of the mark that will be left next.
uint64_t next_mark();
// Takes that number. leave_mark() must follow, once the lock is released.
uint64_t number_mark(const Ownership&);
void leave_mark(Engine& engine, uint64_t mark);
// They note the next mark. It is read under the lock, or another thread might leave it before a
// block's last kernel.
void rank_all_that_are_idle(const Ownership&);
// For work on the engine's stream that uses bytes of the pinned heap, into which evictions write.
void note_use_of_pinned_heap(const Ownership&);

// These queue a copy. The host's bytes must stay as they are until the queue has passed it.
void upload(const void* from, GpuBlock& to, size_t nbytes);
// No kernel that may still be queued writes the host's bytes, which are pinned.
void upload_beside(const void* from, GpuBlock& to, size_t nbytes);
// The same, but later kernels do not wait for it. It returns the copy's end.
c10::Event start_upload(const void* from, const GpuBlock& to, size_t nbytes);
void move_beside(const GpuBlock& from, const GpuBlock& to);
// Into bytes of the pinned heap.
void download_beside(const GpuBlock& from, void* to);

// A copy of a storage's present values that is made now. The caller tells the audit.
c10::Storage eager_copy(const c10::Storage& source, c10::Device device);

// Waits for the copy. If the values are gone with a lost engine or a fork, the error says so.
void download_now(const GpuBlock& from, void* to, size_t nbytes);

}  // namespace unimem
