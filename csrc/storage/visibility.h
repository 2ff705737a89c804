// Whether the host can get at bytes that a GPU's kernel is using.
//
// Note [Wait when the host touches]
// The host reaches a unimem tensor through ops and moves, which wait first. A CPU tensor over the
// same bytes does not, so a kernel that writes them finishes before its op returns. One that only
// reads them need not, if every such tensor can be made to wait at its next write. From torch 2.13
// a storage has a hook for that. NumPy, DLPack and other processes write unseen.
#pragma once

#include <c10/core/Storage.h>

namespace unimem {

// Whether nothing but this storage reaches its bytes.
bool is_held_alone(const c10::Storage& storage);

// For a kernel on `storage` that has just been queued: keeps the host from racing it. False if only
// waiting for it now would do that.
bool guard_from_host(const c10::Storage& storage, bool written);

// Checkpoints are loaded as slices of a mapped file's storage. Only Python makes those, so it shows
// us one, by whose deleter we know the others.
void learn_storage_slices(const c10::Storage& example);

}  // namespace unimem
