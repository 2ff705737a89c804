// The copy that a copy-on-write storage makes at its first write.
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

namespace unimem {

// Whether the storage is copy-on-write. Takes no lock.
bool is_lazy(const c10::Storage& storage);

// Makes the last holder of lazy bytes their plain owner. False if the storage is still lazy.
bool take_over(const c10::Storage& storage);

// Gives a lazy storage bytes of its own. If it throws, every holder still has its values.
void materialize(const c10::Storage& storage, std::string_view reason = audit::kCopyOnWrite);

// Another holder of the storage's bytes, which become lazy if they were not. Null if they have a
// deleter that torch cannot wrap. The caller holds Lock::Ownership.
c10::Storage new_lazy_holder_unsafe(const c10::Storage& storage);

}  // namespace unimem
