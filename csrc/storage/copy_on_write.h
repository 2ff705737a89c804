// Storages that share bytes until the first write, on torch's own copy-on-write machinery. In
// names, that is "cow".
//
// Note [Copy first, then let go]
// torch gives up the storage's share of the bytes before it allocates the copy, and holds a lock
// that their deleter needs until the copy is made. Running out of memory there frees live bytes,
// calling Python there can deadlock, and two threads at once let go twice. So we make the copy
// ourselves, and leave torch only the case of the last holder. Before torch 2.13, which has no
// hook for this, writes that do not cross the bridge still take torch's way.
#pragma once

#include <c10/core/Storage.h>

#include "base/audit.h"
#include "storage/shared_bytes.h"

namespace unimem {

// Whether the storage is copy-on-write. Takes no lock.
bool is_cow(const c10::Storage& storage);

// Makes the last holder of copy-on-write bytes their plain owner. False if the storage is still
// copy-on-write.
bool take_over(const c10::Storage& storage);

// Gives a copy-on-write storage bytes of its own. If it throws, every holder still has its values.
void materialize(const c10::Storage& storage, std::string_view reason = audit::kCopyOnWrite);

// Whether the storage came from torch.load, and has been neither moved nor exported since.
bool is_as_loaded(const c10::Storage& storage);

// Whether torch sees every write to these bytes. It does not if NumPy, DLPack, another process or
// an alias from a sharing move can reach them.
bool can_be_cow(const c10::Storage& storage);

// A storage on `device` with `source`'s values. Requires can_be_cow(source).
c10::Storage cow_copy(const c10::Storage& source, c10::Device device);

// The same if `source` is copy-on-write already, and otherwise null.
c10::Storage another_cow_holder(const c10::Storage& source, c10::Device device);

// The same values in new bytes, copied now.
c10::Storage eager_copy(const c10::Storage& source, c10::Device device);

// Where engines attach their mappings to copy-on-write bytes from outside the pool.
//
// torch's copy-on-write wants the deleter's context to be the data pointer itself, which leaves no
// room for a SharedBytes. So such bytes get a deleter that finds their record by their address.

// Whether they are a slice of a mapped checkpoint. Even their last holder copies before it writes,
// since an open checkpoint would hand the written values out again.
bool is_cow_in_a_file(const c10::Storage& storage);

// Calls `visit` with a lock held. False if the storage's bytes have no such record.
bool with_cow_record(const c10::Storage& storage, c10::function_ref<void(SharedBytes&)> visit);

}  // namespace unimem
