// The record of what is in a GPU's own memory. residency/residency.h decides what goes there.
//
// Note [A pointer leads to the current values]
// A storage's bytes are on the host, perhaps with a replica on the GPU, or on the GPU alone. In
// each case its data pointer leads to its current values, and a replica is only a cache: whatever
// writes the host's bytes drops it. So there is no dirty bit, and no stale byte. A storage that the
// host shares or has exported is never on the GPU alone.
#pragma once

#include "storage/buffer.h"

namespace unimem {

class Engine;

// The number of the CUDA graph that this thread is capturing, or zero. See residency/capture.h.
inline thread_local uint64_t running_capture = 0;

inline void refuse_in_capture(std::string_view what) {
  TORCH_CHECK(running_capture == 0, what,
              " cannot be captured in a CUDA graph, which replays only the GPU's kernels. Do this "
              "before or after the capture. `torch-unimem info` says which engine is active.");
}

// One allocation from the GPU's own allocator. A reference beyond the first pins it.
struct GpuBlock : c10::intrusive_ptr_target, c10::IntrusiveListHook {
  GpuBlock(Engine& engine, c10::DataPtr native, size_t nbytes, bool is_counted);
  ~GpuBlock() override;

  // Inductor gives a CUDA graph's output other bytes, or has torch raise here, once that runs
  // again.
  void* address() const { return wrapped ? wrapped->data_ptr().get() : native.get(); }

  Engine& engine;
  c10::DataPtr native;
  const size_t nbytes;
  const bool is_counted;  // Otherwise its bytes are another block's, or another library's.
  const uint64_t number;  // Later blocks have higher ones.
  const uint64_t born_in_capture = running_capture;
  bool is_in_graphs_pool = false;         // Its bytes last as long as that graph.
  const c10::Storage* wrapped = nullptr;  // The native storage that it holds, if it does.

  bool is_in_slab = false;  // See Note [Slabs, since holes cost waits].

  // Not if it holds another storage, or if an alias that was lent may go on writing it.
  std::atomic<bool> may_be_replica{true};

  // These are guarded by Lock::Ownership.
  size_t pointers = 0;               // The data pointers from pointer_to() that still live.
  c10::DeviceIndex device = 0;       // In whose statistics those count.
  std::optional<WeakStorage> owner;  // The storage whose bytes it is.
  Holder* replica_of = nullptr;
  std::weak_ptr<std::optional<c10::intrusive_ptr<GpuBlock>>>
      graphs_hold;  // It ends with the owner.
  // See storage/ranking.h.
  struct Rank {
    enum Kind : uint8_t { Streamed, Replica, OnlyOnGpu, Last, kKinds } kind;
    bool is_expected;
    uint64_t time, deadline;
  };
  std::optional<Rank> rank;
  uint64_t mark = UINT64_MAX;  // No kernel after it has used the block. See residency/link.h.
  UseTimes uses;
  bool has_been_on_host = false;
  std::optional<pending::UnseenWork> given_address;  // See Note [A given address lasts].
};
using BlockRef = c10::intrusive_ptr<GpuBlock>;

// Guarded by Lock::Ownership, but for the atomics.
struct GpuBlocks {
  c10::IntrusiveList<GpuBlock> listed;  // Those with an owner or a holder.
  std::atomic<size_t> count{0}, bytes{0}, peak_bytes{0};
  std::atomic<size_t> replica_bytes{0}, free_in_slabs{0};
  size_t held_bytes() const { return bytes + free_in_slabs; }
  // Storages that are on the host, and the blocks whose address they have given.
  std::vector<std::pair<WeakStorage, BlockRef>> away;
  std::atomic<bool> is_any_away{false};
  size_t evicted_bytes = 0;       // Of live storages that had to leave, and have not come back.
  size_t written_back_bytes = 0;  // Since ranking started.
};
inline GpuBlocks& gpu_blocks = *new GpuBlocks();

// The deleter of a data pointer whose context is a GpuBlock.
void release_block(void* block);

inline bool is_on_gpu(c10::StorageImpl& storage) {
  return internals::deleter_of(storage) == &release_block;
}
inline bool is_on_gpu(const c10::Storage& storage) {
  return storage && is_on_gpu(*storage.unsafeGetStorageImpl());
}

// Null unless the storage is on the GPU. The caller holds the lock, or has a Use of the storage.
inline GpuBlock* block_of(c10::StorageImpl& storage) {
  return internals::pointer_of(storage).cast_context<GpuBlock>(&release_block);
}

// See Note [A given address lasts].
bool has_given_address(const Ownership&, c10::StorageImpl& storage);

// A data pointer with the tag `tag` that makes the block some bytes of the unimem `device`.
c10::DataPtr pointer_to(BlockRef block, c10::Device device, c10::Device tag);

// Has a native `alias` over the block keep it alive, and nothing more.
void keep_alive(const c10::Storage& alias, BlockRef block);

// For a storage that has just been given its bytes. If they are a block, it can be evicted now.
void note_owner(const c10::Storage& storage);

// For a block that has an owner or a holder, and is being used.
void touch(const Ownership&, GpuBlock& block);
// For one that may have lost the last of those.
void unlist_if_unused(const Ownership&, GpuBlock& block);

void set_replica(const Ownership&, Holder& holder, BlockRef block);
void drop_replica(const Ownership&, Holder& holder);
// For a write to the holder's bytes on the host: its own replica goes, and those of its sharers.
void drop_replicas(const Ownership&, Holder& holder);

void set_evicted(const Ownership&, Holder& holder, bool is_evicted);

// residency/ sets it.
inline void (*return_to_slab)(const GpuBlock& dying) = nullptr;

// Gives a storage that is on the GPU bytes on the host for good. `use` is the caller's, or null.
// residency/ sets it.
struct Use;
inline void (*migrate_to_host)(c10::StorageImpl& storage, Use* use) = nullptr;

}  // namespace unimem
