// A CUDA graph's hold on unimem tensors.
//
// Note [Captured bytes are the GPU's]
// A graph replays bare addresses, and a tensor on the host may be given other bytes at any write.
// So every operand of a captured kernel first gets a block from the GPU's own allocator, on any
// kind of GPU, and the graph keeps that block. It keeps a result's only while the result lives.
// Nothing shares a block with the host. A tensor that has since migrated to the host goes back into
// its block before the next replay.
//
// Only kernels run on the capturing stream. Uploads run at once, on the engine's own.
#pragma once

#include <c10/core/Stream.h>

#include <span>
#include <unordered_map>
#include <unordered_set>

#include "engines/native_results.h"
#include "residency/location.h"
#include "storage/uses.h"

namespace unimem {

class Capture {
 public:
  // From now until end(), this thread's kernels go to `stream`. A null `engine` is the cpu engine.
  Capture(Engine* engine, c10::Stream stream);
  Capture(const Capture&) = delete;
  ~Capture();
  void end();

  // Null unless this thread is capturing.
  static Capture* current();

  // The capture's part of the GPU's door, before writes are prepared.
  void hold_operands(Engine& engine, Uses& uses, std::span<Location> locations);
  // Bytes of `device` from the graph's own pool, with the tag `tag`.
  c10::DataPtr allocate(size_t nbytes, c10::Device device, c10::Device tag);

  // `launch` queues the graph on the current stream.
  void replay(c10::function_ref<void()> launch);

  Engine* const engine;
  const c10::Stream stream;

 private:
  struct Held {
    // That of a result ends when the program frees the result. Guarded by Lock::Ownership.
    std::shared_ptr<std::optional<BlockRef>> block;
    WeakStorage owner;
  };

  void hold(const Ownership&, GpuBlock& block);

  uint64_t number_;
  bool has_our_kernels_ =
      false;  // Otherwise it is the stock device's graph, on the caller's stream.
  std::vector<Held> held_;
  // See Note [A given address lasts].
  std::unordered_map<const c10::StorageImpl*, c10::Storage> in_place_;
  std::unordered_set<const GpuBlock*> known_;
};

}  // namespace unimem
