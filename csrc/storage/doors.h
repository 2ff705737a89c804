// The ways to a storage's bytes. They make the copies that lazy moves have put off.
//
// Note [Two doors]
// Whoever touches a unimem tensor's bytes declares Uses of them, and passes those through
// for_host(), here, or for_engine(), in tensor/reach.h. From then on no other thread gives the
// storages other bytes. The doors also take bytes to a GPU's own memory and back: see
// storage/gpu_blocks.h.
#pragma once

#include "base/left_in_parent.h"
#include "storage/mapped_file.h"
#include "storage/relocation.h"

namespace unimem {

inline void refuse_if_gone(const c10::StorageImpl& storage) {
  refuse_if_left_in_parent(storage);
  MappedFile::refuse_if_lost(storage);
}

// What any look at a storage's bytes starts with, also one that passes no door.
inline void prepare_any_use(c10::StorageImpl& storage) {
  refuse_if_gone(storage);
  if (collectives_in_flight.load(std::memory_order_relaxed) > 0) [[unlikely]]
    join_collectives_on(storage);
}

// The first half of a door, which starts the uses.
void start_uses(Uses& uses);
// The second. Afterwards each storage that is written overlaps no lazy holder, and has no replica.
void prepare_writes(Uses& uses);
// Both.
void begin_uses(Uses& uses);

// The door for the host. Afterwards it may touch the bytes, and any that it allocates.
void for_host(Uses& uses);
// The same, but it waits only for the work that is queued on these very bytes.
void for_export(Uses& uses);

// The door for a write that no Use will cover: one by torch's own CPU code.
void prepare_write(c10::StorageImpl& storage);

// For a storage that was to be overwritten, of which only the first `written` bytes were.
void restore_unwritten(Uses& uses, c10::StorageImpl& storage, size_t written);

// Gives a unimem storage new bytes, which start with its old values.
void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace unimem
