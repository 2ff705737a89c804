// The tensors that a forked child did not get. See Note [A child gets no large pinned tensor].
#pragma once

#include <c10/core/StorageImpl.h>

#include <algorithm>
#include <vector>

#include "base/byte_range.h"

namespace unimem {

// In order. It is set only at a fork, and these bytes are never freed afterwards.
inline const std::vector<ByteRange>* left_in_parent = nullptr;

inline bool is_left_in_parent(const void* address) {
  if (!left_in_parent) [[likely]]
    return false;
  const auto* byte = static_cast<const char*>(address);
  const auto found = std::ranges::upper_bound(*left_in_parent, byte, {}, &ByteRange::end);
  return found != left_in_parent->end() && found->begin <= byte;
}

// Another thread may be giving the storage new bytes, so only such a child reads its address. There
// the answer is the same for both addresses, since what was left in the parent never moves.
inline void refuse_if_left_in_parent(const c10::StorageImpl& storage) {
  TORCH_CHECK(!left_in_parent || !is_left_in_parent(storage.data()),
              "This unimem tensor is in memory that the GPU's driver has pinned, which a forked "
              "child does not get. Before the fork, move it with .cpu() or call share_memory_(). "
              "Or use the \"spawn\" start method.");
}

}  // namespace unimem
