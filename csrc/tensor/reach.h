// The door for a GPU. See Note [Two doors].
//
// Note [Wait when the host touches]
// The host reaches a unimem tensor through ops and moves, which wait first, and a lazy CPU holder
// waits in its write hook. A CPU tensor that shares the bytes does not, so a kernel that writes
// them finishes before its op returns. One that only reads them need not, if every such tensor can
// be made to wait at its next write. NumPy, DLPack and other processes write unseen.
#pragma once

#include <span>

#include "mapping/regions.h"
#include "residency/location.h"
#include "storage/doors.h"
#include "storage/gpu_blocks.h"

namespace unimem {

class Engine;

// Fills in a location for each of the uses. Bytes that the engine cannot reach, such as a
// checkpoint's at an odd address, first move into the pool for good, if they may.
void for_engine(Engine& engine, Uses& uses, std::span<Location> locations);

// Whether the same storages would be found at the same places again.
bool are_settled(Engine& engine, const Uses& uses, std::span<const Location> locations);

// Gives a storage, if it may be moved, other bytes for good: at a multiple of `alignment`.
void realign(c10::StorageImpl& storage, size_t alignment);

// Whether the host would wait before it touched bytes that these kernels use.
bool are_guarded(const Ownership&, const Uses& uses, std::span<const Location> locations);

// For kernels that have just been queued, before their uses end. It waits for the GPU if nothing
// else would keep the host from racing them.
void hand_to_queue(Engine& engine, const Uses& uses, std::span<const Location> locations);

}  // namespace unimem
