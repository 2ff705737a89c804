// Ownership of bytes that several storages point at.
//
// Note [Storages own the bytes, not each other]
// resize_() and share_memory_() swap a storage's data pointer and free the old one, so an alias
// that merely held the source's storage would dangle. The first move therefore takes the
// source's deleter away and puts it behind a reference count, of which the source and every alias
// hold one each. The count is c10's RefcountedDeleterContext, because Storage::is_alias_of
// recognises it, and with that torch's overlap checks see through a move.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <array>
#include <vector>

#include "base/byte_range.h"
#include "base/torch_internals.h"
#include "pool/mapping_slots.h"

namespace unimem {

// What a move with non_blocking=True says of its result: until the host has synchronized, it will
// not read the bytes or, if they are pinned, write them. Those are CUDA's rules.
enum class Promise : uint8_t { None, NoReads, NoReadsOrWrites };

struct Watchers;

// What is known about shared bytes. Guarded by Lock::Ownership.
struct SharedBytes {
  // A weak reference, since taking a strong one can take the GIL.
  struct Owner {
    std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> storage;
    Promise promise = Promise::None;

    c10::StorageImpl* get() const {
      return storage && !storage->expired() ? internals::target_of(*storage) : nullptr;
    }
  };

  std::unique_ptr<void, c10::DeleterFnPtr> original;
  // Every op reads these, without the lock, so they lie together.
  std::atomic<bool> follows_versions{false};      // Whether the watchers do.
  std::atomic<bool> repeated{false};              // A move had several elements at one address.
  std::atomic<bool> exported_from_device{false};  // As `exported`, and no CPU storage shows it.

  bool exported = false;       // A pointer to them has left torch.
  bool in_a_file = false;      // See is_cow_in_a_file().
  MappingSlots mappings = {};  // After `original`, so that it dies first.
  size_t mapped_bytes = 0;     // How many of them a GPU's queued kernels may be using.
  std::shared_ptr<Watchers> watchers = {};
  std::array<Owner, 4> storages = {};  // As many as there was room for.
};

// Frees the bytes once no queued kernel uses them. See Note [Freed bytes may still be in use].
void delete_shared_bytes(void* bytes);

// A new storage on `device` that owns `source`'s bytes jointly with it.
c10::Storage share_storage(const c10::Storage& source, c10::Device device);

// The same, as a bare pointer.
c10::DataPtr share_bytes(const c10::Storage& source, c10::Device device);

// Lets go of what share_bytes() gave. See Note [c10's deleter races].
void drop_share(c10::DataPtr share);

// A storage that lets go in that way, for bytes that are a share or may be replaced by one.
c10::Storage alias_storage(c10::DataPtr bytes, size_t nbytes, bool resizable);

// Whether `storage` holds its bytes through the reference count. Takes no lock.
bool is_shared(const c10::Storage& storage);

// Whether the bytes' SharedBytes::follows_versions is set. Takes no lock.
bool follows_versions(const c10::Storage& storage);

// Whether a write through a shared `storage` can show nowhere else, as for a weight whose source is
// gone. Takes no lock, and may say no where with_owners() would find that it is so.
bool is_surely_private(const c10::Storage& storage);

// Whether any other storage owns these bytes too.
bool has_other_owners(const c10::Storage& storage);

// The owners of shared bytes.
struct Owners {
  Owners(SharedBytes& bytes, int count) : bytes(bytes), count(count) {}

  SharedBytes& bytes;
  c10::SmallVector<std::pair<c10::StorageImpl*, Promise>, 4>
      on_host;  // Valid while the lock is held.
  int count;
  bool all_known = true;            // Otherwise `on_host` may lack some.
  Promise promise = Promise::None;  // Of the storage that was asked about.
};

// Calls `visit` with the lock held, unless the bytes were never shared.
void with_owners(const c10::Storage& storage, c10::function_ref<void(const Owners&)> visit);

// For the result of a move. Promise::None also ends the promises of earlier moves.
void set_promise(const c10::Storage& storage, Promise promise);

// Rules out a copy-on-write move, whose first write would leave an exported pointer dangling.
void note_export(const c10::Storage& storage);

// Gives a sole owner its original deleter back. False if anything else can reach the bytes.
bool make_exclusive(const c10::Storage& storage);

// Gives the bytes a SharedBytes record if they have none, without adding an owner.
void ensure_record(const c10::Storage& storage);

// Calls `visit` with the lock held, unless the bytes were never shared.
void with_shared_bytes(const c10::Storage& storage, c10::function_ref<void(SharedBytes&)> visit);

// Gives a storage other bytes. See Note [Storages own the bytes, not each other].

// Lets go of the old ones, without first copying them should they be copy-on-write. If they are no
// longer at `expected`, another thread was first, and it is `bytes` that go.
void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes, size_t nbytes,
                   const void* expected);

// Gives a unimem storage new bytes, which start with its old values.
void resize_storage(const c10::Storage& storage, size_t nbytes);

}  // namespace unimem
