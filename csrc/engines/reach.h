// The door for a GPU. See Note [Two doors].
//
// Note [Wait when the host touches]
// The host reaches a unimem tensor through ops and moves, which wait first, and a lazy CPU holder
// waits in its write hook. A CPU tensor that shares the bytes does not, so a kernel that writes
// them finishes before its op returns. One that only reads them need not, if every such tensor can
// be made to wait at its next write. NumPy, DLPack and other processes write unseen.
#pragma once

#include <span>

#include "engines/regions.h"
#include "storage/access.h"
#include "storage/gpu_blocks.h"

namespace unimem {

class Engine;

// Where an engine finds one storage of an Access.
struct Location {
  size_t alignment = 1;               // What the kernel needs of its address.
  size_t used = 0;                    // The bytes of the operands on it.
  size_t first = SIZE_MAX, last = 0;  // The offsets between which those lie.
  size_t looked_up = 0;  // If the kernel only looks rows up in it, the bytes that it will read.
  std::optional<NativeBytes> bytes = {};  // Empty if it has to be staged.
  BlockRef block = {};                    // If they are in the GPU's own memory.
  bool is_uploading = false;
  bool is_a_part = false;  // The block has only the bytes from `first` on that the kernel uses.
  bool wants_own_buffer = false;  // At an offset in a buffer object, the kernel would copy it.

  // Makes `first` and `last` the bounds of a part that is aligned as the whole storage would be.
  void bound_part(size_t nbytes) {
    constexpr size_t kAlignment = 512;  // That of the GPU's allocator.
    last = used ? std::min(last, nbytes) : 1;
    first = std::min(first, last - 1) / kAlignment * kAlignment;
  }
};

// Fills in a location for each of the access's uses. Bytes that the engine cannot reach, such as a
// checkpoint's at an odd address, first move into the pool for good, if they may.
void for_engine(Engine& engine, Access& access, std::span<Location> locations);

// Whether the same storages would be found at the same places again.
bool are_settled(Engine& engine, const Access& access, std::span<const Location> locations);

// Gives a storage, if it may be moved, other bytes for good: at a multiple of `alignment`.
void realign(c10::StorageImpl& storage, size_t alignment);

// For a kernel that has just been queued, before its access ends. It waits for the GPU if nothing
// else would keep the host from racing that kernel.
void after_launch(const Access& access, std::span<const Location> locations);

}  // namespace unimem
