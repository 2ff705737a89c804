#include "storage/doors.h"

#include <algorithm>
#include <cstring>

#include "base/audit.h"
#include "base/pending.h"
#include "pool/allocators.h"
#include "storage/addresses.h"
#include "storage/compaction.h"
#include "storage/gpu_blocks.h"

namespace unimem {
namespace {

// False if one of the storages has to be separated first.
bool are_writes_prepared(const Ownership& lock, Uses& uses) {
  for (const Use& use : uses.list) {
    Holder* written = use.intent == Intent::Read ? nullptr : holder_of(lock, *use.storage);
    if (!written) continue;
    drop_replicas(lock, *written);
    if (must_separate(lock, written)) return false;
  }
  return true;
}

// `look` saves most ops a second turn at the lock.
template <typename Look>
void start_and_look(Uses& uses, const Look& look) {
  for (const Use& use : uses.list) refuse_if_gone(*use.storage);
  compact_buffers();
  Ownership lock;
  const auto has_waited = [&](const Use& use) { return wait_if_kept_out(lock, *use.storage); };
  while (any_is_exclusive(lock) && std::ranges::any_of(uses.list, has_waited)) continue;
  uses.start(lock);
  look(lock);
  lock.unlock();
  if (collectives_in_flight.load(std::memory_order_relaxed) > 0) [[unlikely]] {
    for (const Use& use : uses.list) join_collectives_on(*use.storage);
  }
}

void bring_to_host(Uses& uses) {
  begin_uses(uses);
  const auto is_away = [](const Use& use) { return is_on_gpu(*use.storage); };
  while (std::ranges::any_of(uses.list, is_away)) [[unlikely]] {
    for (Use& use : uses.list) migrate_to_host(*use.storage, &use);
    prepare_writes(uses);
  }
}

void wait_for_kernels_on(c10::StorageImpl& storage, Ownership& lock) {
  const uint64_t position = own_uses(lock, storage).queued.until;
  lock.unlock();
  if (pending::finished >= position) return;
  const audit::Span span("write on the host");
  pending::wait_for(position);
}

}  // namespace

void start_uses(Uses& uses) {
  start_and_look(uses, [](const Ownership&) {});
}

void begin_uses(Uses& uses) {
  bool are_prepared = false;
  start_and_look(uses,
                 [&](const Ownership& lock) { are_prepared = are_writes_prepared(lock, uses); });
  if (!are_prepared) [[unlikely]]
    prepare_writes(uses);
}

void prepare_writes(Uses& uses) {
  while (!are_writes_prepared(Ownership(), uses)) {
    for (Use& use : uses.list) {
      if (use.intent != Intent::Read) separate(*use.storage, &use);
    }
  }
}

void for_host(Uses& uses) {
  if (running_capture && !uses.list.empty()) refuse_in_capture("An op on the CPU");
  bring_to_host(uses);
  pending::wait();
}

void for_export(Uses& uses) {
  bring_to_host(uses);
  for (const Use& use : uses.list) {
    Ownership lock;
    note_torchs_write(lock, *use.storage);
    wait_for_kernels_on(*use.storage, lock);
  }
}

void prepare_write(c10::StorageImpl& storage) {
  Ownership lock;
  note_torchs_write(lock, storage);
  const Use* lent = internals::context_of(storage) ? nullptr : use_of_alias(lock, storage);
  c10::StorageImpl& written = lent ? *lent->storage : storage;
  const std::thread::id lender = lent ? lent->group->thread() : std::thread::id();
  lock.unlock();
  separate_for(lender, written);
  lock.lock();
  Holder* holder = holder_of(lock, written);
  if (!holder) return;
  drop_replicas(lock, *holder);
  wait_for_kernels_on(written, lock);
}

void restore_unwritten(Uses& uses, c10::StorageImpl& storage, size_t written) {
  for (const auto& [of, old] : uses.overwritten) {
    const size_t nbytes = std::min(old.nbytes(), storage.nbytes());
    if (of != &storage || written >= nbytes) continue;
    Uses copying(old, Intent::Read);
    copying.list.push_back({&storage, Intent::Write});
    for_host(copying);
    std::memcpy(static_cast<char*>(const_cast<void*>(storage.data())) + written,
                static_cast<const char*>(old.data()) + written, nbytes - written);
    audit::note_copy_later("first write to copy-on-write bytes", nbytes - written);
  }
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr bytes = allocate_on(storage.device(), nbytes);
  Uses reading(storage, Intent::Read);
  for_host(reading);
  if (const size_t kept = std::min(nbytes, storage.nbytes()); kept > 0 && storage.data()) {
    std::memcpy(bytes.get(), storage.data(), kept);
  }
  replace_bytes(storage, std::move(bytes), nbytes, storage.data());
}

}  // namespace unimem
