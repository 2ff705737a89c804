// Makes room in a GPU's own memory. See Note [The resident set stays fixed].
#pragma once

#include "base/audit.h"
#include "storage/access.h"
#include "storage/gpu_blocks.h"

namespace unimem::eviction {

// A new block, or null if no room can be made. `incoming` has the uses of the bytes that are to be
// uploaded into it, if there are any.
BlockRef allocate_block(Engine& engine, size_t nbytes, const UseTimes& incoming = {});

// Gives a storage that is on the GPU bytes on the host. Unless that is to make room, the block
// stays as their replica.
bool migrate_to_host(c10::StorageImpl& storage, audit::Crossing why);

// Raises the limit if another program has given memory back.
void look_for_more_room(Engine& engine);

// Caps the bytes that we keep in the GPU's memory.
void set_cap(size_t nbytes);
// What that, the GPU's size and other programs leave us.
size_t limit(Engine& engine);

// Whether so many bytes are too much of that to stream.
bool is_large(Engine& engine, size_t nbytes);

// The GPU's free and total bytes.
std::pair<size_t, size_t> memory_info(Engine& engine);

}  // namespace unimem::eviction
