// Gives a storage other bytes. See Note [Storages own the bytes, not each other].
#pragma once

#include <c10/core/Storage.h>

namespace unimem {

// Lets go of the old ones, without first copying them should they be copy-on-write.
void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes);

// Gives a unimem storage new bytes, which start with its old values.
void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace unimem
