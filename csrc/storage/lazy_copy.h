// Storages that share bytes until the first write, on torch's own copy-on-write machinery.
#pragma once

#include <c10/core/Storage.h>

#include "storage/deferred_copy.h"

namespace unimem {

// Whether the storage came from torch.load, and has been neither moved nor exported since.
bool is_as_loaded(const c10::Storage& storage);

// Whether torch sees every write to these bytes. It does not if NumPy, DLPack, another process or
// an alias from a sharing move can reach them.
bool can_copy_lazily(const c10::Storage& storage);

// A storage on `device` with `source`'s values. Requires can_copy_lazily(source).
c10::Storage lazy_copy(const c10::Storage& source, c10::Device device);

// The same if `source` is lazy already, and otherwise null.
c10::Storage lazy_copy_if_lazy(const c10::Storage& source, c10::Device device);

// The same values in new bytes, copied now.
c10::Storage eager_copy(const c10::Storage& source, c10::Device device);

}  // namespace unimem
