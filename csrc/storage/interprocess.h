// Unimem storages in shared memory. torch sends only CPU storages to other processes, so one
// travels as a CPU storage over the same mapping. See Note [Mapped memory keeps its deleter].
#pragma once

#include <c10/core/Storage.h>

namespace unimem {

// Whether the storage reaches shared memory through a move, which hides that from torch.
bool in_shared_memory(const c10::Storage& storage);

// Whether another process can map those bytes, given their file's name or else its descriptor.
bool can_be_sent(const c10::Storage& storage, bool by_name);

// Like share_storage() to the CPU, but torch knows the result as shared memory if the bytes are.
c10::Storage share_with_host(const c10::Storage& source);

// Copies `storage`'s values to the shared memory of `host`, and gives it those bytes for good.
void move_to_shared_memory(const c10::Storage& storage, const c10::Storage& host);

}  // namespace unimem
