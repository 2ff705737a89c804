// Slices that are all that is left of a large Buffer get bytes of their own, so that it can go.
#pragma once

#include <atomic>

#include "storage/buffer.h"

namespace unimem {

void compact_later(const Ownership&, Buffer& buffer);
void forget_compaction(const Ownership&, Buffer& buffer);

// A native slice is not compacted, since its address may be in use. The pages around it go back
// to the system.
void discard_unheld_pages(const Ownership&, const Buffer& buffer, ByteRange released);

// For a storage that is about to be shared or exported, after which it could not leave. A slice
// that is off 16 bytes leaves too, since a copy would not be.
void leave_larger_buffer(c10::StorageImpl& storage);

inline std::atomic<bool> any_buffer_is_wasteful{false};
void compact_wasteful_buffers();
// It waits for no thread and calls no Python, so a deleter may call it.
inline void compact_buffers() {
  if (any_buffer_is_wasteful.load(std::memory_order_relaxed)) [[unlikely]]
    compact_wasteful_buffers();
}

}  // namespace unimem
