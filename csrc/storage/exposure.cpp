#include "storage/exposure.h"

#include "storage/uses.h"
#include "storage/write_hook.h"

namespace unimem {

Exposure watch_sharers(const Ownership& lock, c10::StorageImpl& storage) {
  const Holder* holder = holder_of(lock, storage);
  const Unfinished uses = unfinished_uses(lock, storage);
  const bool is_foreign = holder ? holder->buffer->origin == Origin::Foreign : !storage.resizable();
  const bool is_unwatched = is_foreign || uses.has(kExport);
  Exposure found{is_unwatched, is_unwatched, uses.has_writer};
  if (!holder || !holder->shares) return found;
  for (Holder& other : holder->buffer->holders) {
    if (&other == holder || other.only_reads || !other.range.overlaps(holder->range)) continue;
    found.others_write |= !other.storage || other.given_address;
    if (!other.storage || !other.on_host()) continue;
    c10::StorageImpl& sharer = *internals::target_of(*other.storage);
    found.host_reads = true;
    found.host_writes |= !internals::kHasMaterializers ||
                         !can_watch_writes(lock, &other, &sharer, other.range.begin);
    if (!found.host_writes) watch_writes(lock, other, sharer);
  }
  return found;
}

}  // namespace unimem
