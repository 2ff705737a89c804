// Which bytes are in the memory of a GPU that has its own, and which leave to make room.
// See Note [A pointer leads to the current values].
#pragma once

#include <span>

#include "base/flags.h"
#include "engines/engine.h"
#include "residency/location.h"
#include "storage/doors.h"

namespace unimem::residency {

inline bool is_on(const Engine* engine) {
  return engine && engine->has_own_memory() && flags::placement == Placement::Auto;
}

// Bytes of `device` in the GPU's memory, with the tag `tag`. Empty if no room can be made.
c10::DataPtr allocate(Engine& engine, size_t nbytes, c10::Device device, c10::Device tag);

// Bytes for a new tensor, where kernels will use them: on such a GPU, or else in the pool.
c10::DataPtr allocate_result(c10::Device device, size_t nbytes);

// A storage on `device` over one that a kernel allocated, and that has other holders.
// Unless it `is_ours`, its bytes count in no statistics.
c10::Storage wrap(Engine& engine, const c10::Storage& native, c10::Device device,
                  bool is_ours = true);

// The two halves of the GPU's door. Before writes are prepared, each storage that is written takes
// bytes on the GPU, if it may leave the host.
void move_written(Engine& engine, Uses& uses, std::span<Location> locations);
// Afterwards, each location gets its block, which may take an upload. The others stay on the host.
void find_blocks(Engine& engine, const Uses& uses, std::span<Location> locations);

// The same for one storage, whatever the placement. It takes the block `into`, if that is given.
void move_for_good(Engine& engine, c10::StorageImpl& storage, const BlockRef& into);

// See Note [A given address lasts]. One that the host still shares stays there.
void return_to_given_addresses();

// Whether tensors that only the GPU has, such as an optimizer's, have had to leave it of late.
bool is_writing_back();

// Has the GPU give back replicas, and what its allocator has cached.
void empty_cache();

}  // namespace unimem::residency
