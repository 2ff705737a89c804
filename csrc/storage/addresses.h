// CPU storages whose address has been handed out as a number.
//
// Note [An address may be compared or written through]
// Programs compare addresses to see that a move copied nothing, which has to stay true and free.
// Loaders refill one buffer through its address, and move it each time. We tell the two apart by
// what happens. When the address is taken we note a sample of the bytes, and set the write hook. If
// the sample has changed at a move and the hook has not run, someone writes through the address.
// The storage then counts as exported for good. A pinned one does so at once.
#pragma once

#include "storage/buffer.h"

namespace unimem {

// For one that is about to give the address of its byte at `offset`. False if it is none that a
// move could hold lazily, or if torch has to prepare it first.
bool note_address(const c10::Storage& storage, size_t offset);
void note_address_to_read(const c10::Storage& storage);
// The program may have kept the address of the array that has died.
void note_end_of_export(const c10::Storage& storage);
bool is_address_known(const Ownership&, const c10::StorageImpl& storage);
void note_torchs_write(const Ownership&, const c10::StorageImpl& storage);

// For bytes that the program is about to register with the driver itself.
void end_native_mappings(ByteRange bytes);

// Why a move of this storage has to copy on account of its address, or null. Unless that is null,
// the lock may have been released meanwhile.
const char* look_for_raw_writes(Ownership& lock, const c10::Storage& storage);

// For a storage that others use for as long as it lives, unless end_export() says that they have
// stopped.
void export_while_it_lives(const c10::Storage& storage);
void end_export(const WeakStorage& storage);

}  // namespace unimem
