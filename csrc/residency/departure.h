// The ways in which a block gives up its bytes in a GPU's own memory.
#pragma once

#include "base/audit.h"
#include "storage/doors.h"
#include "storage/gpu_blocks.h"

namespace unimem::departure {

// Whether it is ranked and idle. During a capture no copy can start, so only replicas may.
bool may_leave(const Ownership&, const GpuBlock& block);

// Neither of these waits. Each is false if the block has turned out to be in use.
bool evict(GpuBlock& block);
bool move_within_gpu(GpuBlock& block, const BlockRef& to);

// Gives a storage that is on the GPU bytes on the host. Unless that is to make room, the block
// stays as their replica.
bool migrate_to_host(c10::StorageImpl& storage, audit::Crossing why, Use* use = nullptr);

}  // namespace unimem::departure
