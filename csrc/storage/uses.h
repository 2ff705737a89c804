// The one record of who is using a storage's bytes.
//
// Note [A use ends at its fence]
// Whoever has the address of some bytes has a Use of them, until its fence has passed. A use starts
// in a scope, where it passes a door. It may then be handed to a fence that lasts longer: a `lend`
// block, an export's life, a collective's work or a position in the GPU's queue. The doors,
// replicas and eviction all ask which unfinished uses overlap the bytes.
//
// Kernels run in order, so of the uses in the queue only the latest read and write matter, and a
// Buffer has room for those. Bytes without a Buffer count as used by all that is queued. So no op
// allocates anything for its uses.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>

#include <thread>

#include "storage/buffer.h"

namespace unimem {

enum class Intent : uint8_t {
  Read,
  Write,
  Overwrite,  // Every byte is written, and none read.
};

// As bits, for sets of them.
enum Fence : uint8_t {
  kScope = 1,       // A thread's call. Another thread may wait for its end.
  kBlock = 2,       // A `lend` block, which may last for any time.
  kExport = 4,      // Code on the host has the address, and writes through it unseen.
  kCollective = 8,  // It runs beside the engine's stream, until that is made to wait for it.
};

class Collective : public std::enable_shared_from_this<Collective> {
 public:
  // Has the engine's stream wait for it, and hands its uses to the queue.
  virtual void join() = 0;

  // One in a batch cannot be joined before the batch's end.
  std::atomic<bool> has_started{true};

 protected:
  ~Collective() = default;
};
inline std::atomic<size_t> collectives_in_flight{0};

class Uses;

struct Use {
  c10::StorageImpl* storage;
  Intent intent;
  bool is_exclusive = false;  // The storage is being given new bytes, so later uses wait.
  // A CPU storage that points at the bytes. It follows if the storage gets new ones meanwhile.
  c10::StorageImpl* alias = nullptr;
  Uses* group = nullptr;  // It has the fence.
  Use *next = nullptr, **previous = nullptr;
};

// Uses with one fence. The caller keeps their storages' addresses from being used again.
class Uses {
 public:
  Uses() = default;
  Uses(const c10::Storage& storage, Intent intent) {
    list.push_back({storage.unsafeGetStorageImpl(), intent});
  }
  Uses(const Uses&) = delete;
  ~Uses() { end(); }

  // The doors call it. `list` must not change afterwards.
  void start(const Ownership&);
  void make_exclusive(const Ownership&, Use& use);
  void hand_to(const Ownership&, Fence fence, Collective* collective = nullptr);
  void end() {
    if (has_started_) end(Ownership());
  }
  void end(const Ownership&);

  Fence fence() const { return fence_; }
  std::thread::id thread() const { return thread_; }
  Collective* collective() const { return collective_; }

  c10::SmallVector<Use, 6> list;
  // What storages held before an overwrite, which gave them new bytes without a copy.
  struct OldBytes {
    c10::StorageImpl* of;
    c10::Storage bytes;
  };
  std::vector<OldBytes> overwritten;
  // What they held before they were given a copy, while this was using them.
  std::vector<std::shared_ptr<c10::DataPtr>> left_behind;

 private:
  bool has_started_ = false;
  Fence fence_ = kScope;
  std::thread::id thread_;
  Collective* collective_ = nullptr;
};

// Hands a use to the queue, for a kernel or a copy that has just been launched.
void note_queued_use(const Ownership&, Buffer& buffer, Intent intent);

struct Unfinished {
  bool has(unsigned some_fences) const { return fences & some_fences; }

  unsigned fences = 0;
  bool has_writer = false;  // Before one of those fences.
  QueuedUses queued;
};
// The uses of the storage, and of those that share its bytes.
Unfinished unfinished_uses(const Ownership&, c10::StorageImpl& storage);
// The same for the storage's own.
Unfinished own_uses(const Ownership&, c10::StorageImpl& storage);

// The first of the storage's own uses that `is_wanted`, or null. It leaves out the queue's.
Use* find_use(const Ownership&, const c10::StorageImpl& storage,
              c10::function_ref<bool(Use&)> is_wanted);
// The same among the uses of all storages.
Use* find_any_use(const Ownership&, c10::function_ref<bool(Use&)> is_wanted);
inline Use* use_of_alias(const Ownership& lock, const c10::StorageImpl& alias) {
  return find_any_use(lock, [&](const Use& use) { return use.alias == &alias; });
}
bool any_is_exclusive(const Ownership&);

void join_collectives_on(c10::StorageImpl& storage);

void register_uses();

}  // namespace unimem
