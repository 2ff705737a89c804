// The way to a storage's bytes: it makes the copies that lazy moves have put off.
//
// Note [Two doors]
// Whoever touches a unimem tensor's bytes declares them in an Access, and passes it through
// for_host(), here, or for_engine(), in engines/reach.h. Only those two copy, wait for a GPU or map
// memory for one. They also take bytes to a GPU's own memory and back: see storage/gpu_blocks.h.
//
// Note [The device side gets the copy]
// torch has no hook for a read, so a CPU tensor may be in use on any thread, or by its address, and
// has to stay where it is. Every use on the device is inside an Access, for whose end a copy can
// wait. So whichever side is written, it is the device's storage that gets new bytes. Of two lazy
// CPU storages, the later does.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include "base/left_in_parent.h"
#include "base/pending.h"
#include "storage/buffer.h"

namespace unimem {

enum class Intent : uint8_t {
  Read,
  Write,
  Overwrite,  // Every byte is written, and none read.
};

// Between a door and its end, no other thread gives these storages other bytes. The caller keeps
// them alive until it has passed the door.
class Access : public c10::IntrusiveListHook {
 public:
  struct Use {
    c10::StorageImpl* storage;
    Intent intent;
    // A CPU storage that points at the bytes. It follows if this thread gives them a new place.
    c10::StorageImpl* alias = nullptr;
  };

  Access() = default;
  Access(const c10::Storage& storage, Intent intent) {
    uses.push_back({storage.unsafeGetStorageImpl(), intent});
  }
  ~Access() { end(); }

  // What both doors start with: each storage that is written overlaps no lazy holder afterwards.
  void begin();
  void end();

  // For a storage that was to be overwritten, of which the first `written` bytes were.
  void restore_unwritten(c10::StorageImpl& storage, size_t written);
  bool has_skipped_copies() const { return !old_bytes_.empty(); }

  c10::SmallVector<Use, 6> uses;

 private:
  friend struct Relocation;

  bool active_ = false, exclusive_ = false;
  bool parked_ = false;  // Its thread is waiting for a relocation, which must not wait for it.
  std::thread::id thread_;
  // What storages held before they were given new bytes inside this access, or for an overwrite.
  struct OldBytes {
    c10::StorageImpl* of;
    c10::Storage bytes;
  };
  std::vector<OldBytes> old_bytes_;
  std::vector<std::shared_ptr<c10::DataPtr>> left_behind_;
};

// What any use of a storage's bytes starts with, also one that passes no door.
inline void prepare_any_use(const c10::StorageImpl& storage) {
  refuse_if_left_in_parent(storage);
  pending::join(storage);
}

// The door for the host. Afterwards it may touch the bytes, and any that it allocates.
void for_host(Access& access);

// Whether a write through the holder, which may be null, has to be kept from others.
bool must_separate(const Ownership&, Holder* holder);

// Afterwards a write to the storage shows in no lazy holder. For `overwriter`, see Intent.
void separate(c10::StorageImpl& storage, Access* overwriter = nullptr);

// The door for a write that no Access will cover: one by torch's CPU code, or through an export.
void prepare_write(c10::StorageImpl& storage);

// Whether an Access is writing the storage, or giving it new bytes.
bool is_being_written(const Ownership&, const c10::StorageImpl& storage);

// Whether relocate() may be called: no export and no sharing holder would stay behind.
bool can_relocate(const Ownership&, c10::StorageImpl& storage);

// Gives the storage bytes of its own, with the same values, `from` an allocator whose bytes the
// host may touch at once. False if it has been given others than `expected` meanwhile, or may no
// longer be.
bool relocate(c10::StorageImpl& storage, const void* expected, c10::Allocator& from);

// How a storage gets new bytes with its present values.
struct Exchange {
  enum class Patience { Waits, None };  // For other accesses to the storage.

  c10::function_ref<bool(const Ownership&)> is_needed;
  Patience patience = Patience::Waits;
  // Returns the new bytes, while no other thread uses the storage. By default they are a host copy.
  c10::function_ref<c10::DataPtr()> make = nullptr;
  c10::function_ref<void(const Ownership&)> when_done = nullptr;
  Access* overwriter = nullptr;  // With one, the values are not copied, and it gets the old bytes.
};

// False if nothing was done.
bool exchange_bytes(c10::StorageImpl& storage, const Exchange& how);

// Gives a storage other bytes. If its old ones are no longer at `expected`, another thread was
// first, and it is `bytes` that go.
void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes, size_t nbytes,
                   const void* expected);

// Gives a unimem storage new bytes, which start with its old values.
void resize_storage(const c10::Storage& storage, size_t nbytes);

// Slices that are all that is left of a large Buffer get bytes of their own, so that it can go.
void compact_later(const Ownership&, Buffer& buffer);
void forget_compaction(const Ownership&, Buffer& buffer);
// For a storage that is about to be shared or exported, after which it could not leave.
void leave_larger_buffer(c10::StorageImpl& storage);
// It waits for no thread and calls no Python, so a deleter may call it.
void compact_buffers();

void register_accesses();

}  // namespace unimem
