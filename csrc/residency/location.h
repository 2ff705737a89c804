// Where an engine's kernel finds one storage that it uses.
#pragma once

#include "mapping/regions.h"
#include "storage/gpu_blocks.h"

namespace unimem {

struct Location {
  // Makes `first` and `last` the bounds of a part that is aligned as the whole storage would be.
  void bound_part(size_t nbytes) {
    constexpr size_t kAlignment = 512;  // That of the GPU's allocator.
    last = used ? std::min(last, nbytes) : 1;
    first = std::min(first, last - 1) / kAlignment * kAlignment;
  }

  size_t bytes_touched() const { return looked_up ? looked_up : used; }
  bool uses_little_of(size_t nbytes) const { return 2 * bytes_touched() < nbytes; }

  size_t alignment = 1;               // What the kernel needs of its address.
  size_t used = 0;                    // The bytes of the operands on it.
  size_t first = SIZE_MAX, last = 0;  // The offsets between which those lie.
  size_t looked_up = 0;  // If the kernel only looks rows up in it, the bytes that it will read.
  std::optional<NativeBytes> bytes = {};  // Empty if it has to be staged.
  BlockRef block = {};                    // If they are in the GPU's own memory.
  bool is_uploading = false;
  bool was_evicted = false;
  bool is_a_part = false;  // The block has only the bytes from `first` on that the kernel uses.
  bool wants_own_buffer = false;  // At an offset in a buffer object, the kernel would copy it.
};

}  // namespace unimem
