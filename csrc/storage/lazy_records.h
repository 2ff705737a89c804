// Where engines attach their mappings to copy-on-write bytes from outside the pool.
//
// torch's copy-on-write wants the deleter's context to be the data pointer itself, which leaves no
// room for a SharedBytes. So such bytes get a deleter that finds their record by their address.
#pragma once

#include "storage/shared_bytes.h"

namespace unimem {

// For a storage that is about to become lazy. The caller holds Lock::Ownership.
void add_lazy_record_unsafe(const c10::Storage& storage);

// Calls `visit` with a lock held. False if the storage's bytes have no such record.
bool with_lazy_record(const c10::Storage& storage, c10::function_ref<void(SharedBytes&)> visit);

}  // namespace unimem
