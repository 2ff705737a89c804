// Makes room in a GPU's own memory. See Note [The resident set stays fixed].
#pragma once

#include "base/audit.h"
#include "storage/doors.h"
#include "storage/gpu_blocks.h"

namespace unimem::eviction {

// A new block, or null if no room can be made. `incoming` has the uses of the bytes that are to be
// uploaded into it, if there are any.
BlockRef allocate_block(Engine& engine, size_t nbytes, const UseTimes& incoming = {});

// The same, but only if it fits with nothing evicted.
BlockRef block_if_it_fits(Engine& engine, size_t nbytes);

// Gives a storage that is on the GPU bytes on the host. Unless that is to make room, the block
// stays as their replica.
bool migrate_to_host(c10::StorageImpl& storage, audit::Crossing why, Use* use = nullptr);

// Drops replicas of at least `nbytes`, or all that no kernel is about to read. False if there were
// none.
bool drop_replicas_for_others(size_t nbytes);
// For empty_cache(). A replica that has come back since an earlier call, and has been used since
// the last, stays: a loop that calls it at each step would otherwise upload its model at each.
void drop_cached_replicas();

// For a driver that has run out of memory for a kernel or a handle.
void give_room_to_driver(Engine& engine);

}  // namespace unimem::eviction
