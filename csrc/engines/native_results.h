// The scope in which a thread runs a GPU's kernels for us. tensor/diversion.h has what those
// allocate come from us.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <vector>

#include "base/scoped.h"
#include "pool/history.h"

namespace unimem {

class Engine;

// While one lives, what this thread allocates on `engine` belongs to `device`. With a null `engine`
// it stays in the GPU's own allocator.
class NativeResults {
 public:
  // With `most_to_evict_for`, a request that finds no room in the GPU's own memory is refused.
  NativeResults(Engine* engine, c10::Device device, size_t most_to_evict_for = SIZE_MAX);
  ~NativeResults();
  // For an allocation or a copy that is our own, and no kernel's.
  static NativeResults for_ourselves() { return {nullptr, c10::kCPU}; }

  static NativeResults* current() { return innermost_; }  // Null if this thread has none.
  static Engine* current_engine() { return innermost_ ? innermost_->engine : nullptr; }
  static bool is_for_ourselves() { return innermost_ && innermost_->device.is_cpu(); }

  Engine* const engine;
  const c10::Device device;
  const size_t most_to_evict_for;
  NativeResults* const outer = innermost_;

  // The stock allocator's function, while the caller knows that the engine's stream is current.
  c10::DataPtr (*allocate_on_its_stream)(c10::Allocator*, size_t) = nullptr;

  // What a kernel has told record_stream. At the end, the engine's stream waits for those streams.
  std::vector<c10::Stream> side_streams;
  std::vector<const void*> used_on_side_streams;
  std::vector<c10::DataPtr> held_back;  // They are freed after that.

 private:
  static inline thread_local NativeResults* innermost_ = nullptr;

  history::KernelScope recorded_;
  const Scoped<NativeResults*> as_innermost_{innermost_, this};
};

// The engine whose own tensors this thread's Python code has, though it may be in no NativeResults.
inline thread_local const Engine* engine_at_work = nullptr;
// Whether the name that the program is redirected from means the stock GPU here, as it does in a
// kernel that has been lent that GPU's tensors.
bool means_the_stock_gpu();

// Null unless this thread is capturing a CUDA graph. The kernels of a NativeResults then go there.
inline thread_local const c10::Stream* capturing_stream = nullptr;
// The captures in progress on all threads, with the calls in which Inductor may make one.
inline std::atomic<int> possible_captures{0};

// The captures in progress of any graph, also of one that has only the stock device's tensors.
inline std::atomic<int> open_captures{0};

// From the engine's own allocator, whatever NativeResults lives.
c10::DataPtr allocate_natively(Engine& engine, size_t nbytes);

}  // namespace unimem
