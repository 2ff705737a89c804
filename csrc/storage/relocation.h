// Gives a storage other bytes, while no other thread is using it.
//
// Note [The device side gets the copy]
// torch has no hook for a read, so a CPU tensor may be in use on any thread, or by its address, and
// has to stay where it is. Every use on the device is recorded, and a copy can wait for its end. So
// whichever side is written, it is the device's storage that gets new bytes. Of two lazy CPU
// storages, the later does, unless the program has its address and not the other's.
//
// Note [An overwrite skips the copy]
// New bytes that are about to be overwritten need not get the old values. Until the kernel has
// filled them they hold garbage, so the overwriter's use keeps other threads out until it ends. If
// the kernel throws, the storage gets its old bytes back.
#pragma once

#include <span>

#include "storage/uses.h"

namespace unimem {

constexpr std::string_view kFirstWrite = "first write to copy-on-write bytes";

// Frees the native holders of these bytes whose streams have passed. With `must_leave`, the others
// get their copies. See Note [The writer gets the copy]. It is null where no GPU can be reading:
// before the first native move, and in a forked child.
inline std::atomic<void (*)(ByteRange bytes, bool must_leave)> ask_natives_to_leave{nullptr};

// Exchanges a storage's data pointer, whose address and deleter other threads read without the
// lock.
void swap_bytes(c10::StorageImpl& storage, c10::DataPtr& bytes);

// How a storage gets new bytes with its present values.
struct Exchange {
  // For other uses of the storage. With the last, their scopes go on with the old bytes.
  enum class Patience { Waits, None, LeavesOldBytes };

  c10::function_ref<bool(const Ownership&)> is_needed;
  Patience patience = Patience::Waits;
  // Returns the new bytes, which need the values only if it is told so. By default they are on the
  // host.
  c10::function_ref<c10::DataPtr(bool keeps_values)> make = nullptr;
  c10::function_ref<void(const Ownership&)> when_done = nullptr;
  Use* use = nullptr;  // The caller's, which has started. See Note [An overwrite skips the copy].
};
// False if nothing was done.
bool exchange_bytes(c10::StorageImpl& storage, const Exchange& how);

// Undoes the exchanges in which these uses skipped a copy, or only that of one storage.
void give_old_bytes_back(Uses& uses, const c10::StorageImpl* only = nullptr);
// The same for the overwrites that a fork has cut short. Call it while the fork holds the locks.
void abandon_exchanges_in_child(std::span<Uses* const> of_other_threads);

// Whether another thread's exclusive use keeps this one from the storage. If so, it has waited a
// little, with the lock released.
bool wait_if_kept_out(Ownership& lock, const c10::StorageImpl& storage);

// Returns once no other thread is giving the storage other bytes.
void wait_for_exchanges(Ownership& lock, const c10::StorageImpl& storage);

// Whether a write through the holder, which may be null, has to be kept from others.
bool must_separate(const Ownership&, Holder* holder);
// Whether it is the holder that gets new bytes then. See Note [The device side gets the copy].
bool gets_the_copy(const Ownership&, const Holder& holder);

// Afterwards a write to the storage shows in no lazy holder. `use` is as in Exchange.
void separate(c10::StorageImpl& storage, Use* use = nullptr);
// The same for a thread of a kernel that runs in a scope of `lender`'s.
void separate_for(std::thread::id lender, c10::StorageImpl& storage);

// Whether relocate() may be called: no lasting use and no sharing holder would stay behind.
bool can_relocate(const Ownership&, c10::StorageImpl& storage);

// Gives the storage bytes of its own, with the same values, `from` an allocator whose bytes the
// host may touch at once. False if it has been given others than `expected` meanwhile, or may no
// longer be.
bool relocate(c10::StorageImpl& storage, const void* expected, c10::Allocator& from);

// Gives a storage other bytes. If its old ones are no longer at `expected`, another thread was
// first, and it is `bytes` that go.
void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes, size_t nbytes,
                   const void* expected);

}  // namespace unimem
