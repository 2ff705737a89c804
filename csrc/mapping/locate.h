// Finds a storage's bytes on an engine, mapping each segment or foreign buffer only once.
#pragma once

#include <c10/core/Storage.h>

#include "mapping/regions.h"

namespace unimem {

class Engine;

// Empty if the engine cannot reach the bytes in place, or they lack the `alignment`. The storage
// is new, or in use.
std::optional<NativeBytes> locate(Engine& engine, c10::StorageImpl& storage, size_t alignment = 1);

// Has the driver pin the storage's pages, if it can, so that uploads need no staging. False
// for a file's pages that cannot be made fit for it.
bool pin(Engine& engine, c10::StorageImpl& storage);

// As locate(), for a block of the pool.
std::optional<NativeBytes> locate_in_pool(Engine& engine, const void* block);

// Maps bytes that are in no pool, for as long as the result lives. It locates nothing if refused.
std::shared_ptr<Mapping> map_range(Engine& engine, ByteRange bytes);

// How many of the first bytes lie all in one of the driver's regions, or all outside them.
size_t bytes_before_an_edge(Engine& engine, ByteRange bytes);

// Whether a driver takes the address for pinned only because an engine has mapped it.
bool is_registered_by_us(const void* address);

// How much of the host's memory the engine has mapped.
size_t mapped_bytes(Engine& engine);

// A storage on `device` that takes over one which a kernel allocated. The host must be able to see
// that one at `address`.
c10::Storage wrap_native(Engine& engine, const c10::Storage& native, void* address,
                         c10::Device device);

}  // namespace unimem
