// Moved bytes that came from torch's pinned allocator.
//
// Note [A pinned block is found by its context]
// A non-blocking copy records an event with the pinned allocator, which then holds the block back
// until the copy is done. The allocator finds the block by the storage's context, and a move has
// replaced that. So we divert that one virtual function, and try again with the original context.
#pragma once

#include "storage/buffer.h"

namespace unimem {

bool is_from_pinned_allocator(const c10::StorageImpl& storage);

// For a new Buffer of such a storage's bytes, and for one that is about to be freed.
void note_pinned(const Ownership&, Buffer& buffer, c10::Allocator& allocator);
void forget_pinned(const Ownership&, Buffer& buffer);

}  // namespace unimem
