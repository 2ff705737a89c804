// Has a GPU's kernels allocate through us: from our pool, so that their results are born in unified
// memory, or on a GPU with memory of its own from torch's allocator, once room has been made.
//
// Note [The GPU's allocator is diverted]
// Kernels call their device's caching allocator directly. torch's way to divert it, a MemPool,
// does not fit: C++ can enter one only if built against the vendor's SDK, one that stays entered
// turns off empty_cache() and the retry after running out of memory for the user's own GPU tensors,
// and its blocks would be a second cache that our statistics and limits cannot see into. So we
// replace one virtual function, c10::Allocator::allocate, in that one object. Outside a
// NativeResults it forwards to torch's.
#pragma once

#include <c10/core/Allocator.h>

#include "base/scoped.h"
#include "pool/history.h"

namespace unimem {

class Engine;

// Call it before the engine's first launch.
void lend_pool_to(c10::Allocator& allocator);

// While one lives, what this thread allocates on `engine` comes from `device`'s pool, provided that
// the engine was lent the pool and can map it.
class NativeResults {
 public:
  // With `most_to_evict_for`, a request that finds no room in the GPU's own memory is refused.
  NativeResults(Engine* engine, c10::Device device, size_t most_to_evict_for = SIZE_MAX);

  // That of this thread's innermost, if there is one.
  static Engine* current_engine();

  Engine* const engine;
  const c10::Device device;
  const size_t most_to_evict_for;

 private:
  history::KernelScope recorded_;
  const Scoped<const NativeResults*> innermost_;
};

// From the engine's own allocator, whatever NativeResults lives.
c10::DataPtr allocate_natively(Engine& engine, size_t nbytes);

// The host's address of bytes that were allocated in that way, or null for any others.
void* pool_address(const c10::DataPtr& native);

}  // namespace unimem
