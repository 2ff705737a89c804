// How we hear that torch is about to write a storage.
//
// Note [torch clears the hook afterwards]
// The hook runs once: torch takes it off when it has returned, and holds no lock meanwhile. A move
// that set it anew just then would lose it. So once the hook has run on one thread, only that
// thread's moves from the storage are lazy.
//
// Before 2.13 there is no hook, but torch calls one function for a storage with its copy-on-write
// deleter, and we rebind that. A library that is loaded later still calls torch's, which leaves the
// bytes where they are. Its write then counts as one through a raw address.
#pragma once

#include "storage/buffer.h"

namespace unimem {

// Whether watch_writes() would work for a CPU storage at that address. `holder` may be null.
bool can_watch_writes(const Ownership&, const Holder* holder, c10::StorageImpl* storage,
                      const void* address);

// Has the next mutable access to the holder's storage pass through prepare_write() first. Before
// torch 2.13 it does nothing on the device.
void watch_writes(const Ownership&, Holder& holder, c10::StorageImpl& storage);

// The same for a CPU storage that may have no holder. False if that is not possible. Before torch
// 2.13 it does nothing and is true, so every write then passes for one through an address.
bool watch_next_write(const Ownership&, const Holder* holder, c10::StorageImpl& storage);

// The same for a lent alias, from torch 2.13. A Use of its owner must name it.
void watch_alias(c10::StorageImpl& alias);

// The holder of a storage that a torch before 2.13 watches, or else null.
Holder* holder_behind_hook(const Ownership&, c10::StorageImpl& storage);

// Whether the storage is one of torch's own lazy clones, which has no Buffer.
bool is_torchs_lazy_clone(const Ownership&, c10::StorageImpl& storage);

// Before 2.13, the hook of a native move's result. False for any other storage.
inline bool (*before_native_write)(c10::StorageImpl& storage) = nullptr;

void register_write_hook();

}  // namespace unimem
