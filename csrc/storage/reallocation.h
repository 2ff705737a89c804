// Gives a storage other bytes. See Note [Storages own the bytes, not each other].
#pragma once

#include <c10/core/Storage.h>

namespace unimem {

// Lets go of the old ones, without first copying them should they be copy-on-write. If they are no
// longer at `expected`, another thread was first, and it is `bytes` that go.
void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes, size_t nbytes,
                   const void* expected);

// Gives a unimem storage new bytes, which start with its old values.
void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace unimem
