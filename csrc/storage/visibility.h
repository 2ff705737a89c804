// Whether the host can get at bytes that a GPU's kernel is using.
//
// Note [Wait when the host touches]
// The host reaches a unimem tensor through ops and moves, which wait first. A CPU tensor over the
// same bytes does not, so a kernel that writes them finishes before its op returns. One that only
// reads them need not, if every such tensor can be made to wait at its next write. From torch 2.13
// a storage has a hook for that. NumPy, DLPack and other processes write unseen.
#pragma once

#include <c10/core/Storage.h>

#include <string>

namespace unimem {

struct SharedBytes;

// Whether nothing but this storage reaches its bytes.
bool is_held_alone(const c10::Storage& storage);

// For a kernel on `storage` that has just been queued: keeps the host from racing it. False if only
// waiting for it now would do that.
bool guard_from_host(const c10::Storage& storage, bool written);

// Whether the bytes are those of an array or a buffer in this process. The caller holds the lock.
bool is_owned_outside_torch(const c10::Storage& storage, const SharedBytes& bytes);

// Whether this is part of a privately mapped file, as a checkpoint's tensors are.
bool is_slice_of_a_file(const c10::DataPtr& bytes);

// The name of the privately mapped file that holds the storage, or nothing.
std::string mapped_file_of(const c10::Storage& storage);

// Checkpoints are loaded as slices of a mapped file's storage. Only Python makes those, so it shows
// us one, by whose deleter we know the others.
void learn_storage_slices(const c10::Storage& example);

}  // namespace unimem
