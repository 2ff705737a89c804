// A non-blocking move of pinned bytes starts its upload at once, as on the stock device.
#pragma once

#include "storage/gpu_blocks.h"

namespace unimem::residency {

// With `is_on_side_stream`, the engine's stream waits for the copy only when the storage is used.
// Bytes that would not fit are left for their first use.
void prefetch(Engine& engine, const c10::Storage& moved, bool is_on_side_stream);

}  // namespace unimem::residency
