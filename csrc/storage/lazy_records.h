// Where engines attach their mappings to copy-on-write bytes from outside the pool.
//
// torch's copy-on-write wants the deleter's context to be the data pointer itself, which leaves no
// room for a SharedBytes. So such bytes get a deleter that finds their record by their address.
#pragma once

#include "storage/shared_bytes.h"

namespace unimem {

// For a storage that is about to become lazy. The caller holds Lock::Ownership.
void add_lazy_record_unsafe(const c10::Storage& storage);

// Gives a slice of a mapped checkpoint such a deleter. False for any other storage, and for a
// second slice at one address. The caller holds Lock::Ownership.
bool adopt_file_slice_unsafe(const c10::Storage& storage);

// Whether the bytes were adopted in that way. Even their last holder copies before it writes, since
// an open checkpoint would hand the written values out again.
bool is_lazy_in_a_file(const c10::Storage& storage);

// Calls `visit` with a lock held. False if the storage's bytes have no such record.
bool with_lazy_record(const c10::Storage& storage, c10::function_ref<void(SharedBytes&)> visit);

}  // namespace unimem
