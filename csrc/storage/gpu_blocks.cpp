#include "storage/gpu_blocks.h"

#include "pool/pool.h"
#include "storage/ranking.h"

namespace unimem {
namespace {

std::atomic<uint64_t> blocks_made{0};

}  // namespace

void unlist_if_unused(const Ownership& lock, GpuBlock& block) {
  if (block.owner || block.replica_of || !block.is_linked()) return;
  block.unlink();
  ranking::remove(lock, block);
}

GpuBlock::GpuBlock(Engine& engine, c10::DataPtr native, size_t nbytes, bool is_counted)
    : engine(engine),
      native(std::move(native)),
      nbytes(nbytes),
      is_counted(is_counted),
      number(++blocks_made) {
  ++gpu_blocks.count;
  if (!is_counted) return;
  const size_t now = gpu_blocks.bytes += nbytes;
  if (now > gpu_blocks.peak_bytes) gpu_blocks.peak_bytes = now;
}

GpuBlock::~GpuBlock() {
  --gpu_blocks.count;
  if (!is_counted) return;
  gpu_blocks.bytes -= nbytes;
  if (is_in_slab) return_to_slab(*this);
}

void release_block(void* context) {
  const BlockRef block =
      BlockRef::reclaim(static_cast<GpuBlock*>(context));  // Dies after the lock.
  const Ownership lock;
  if (--block->pointers > 0) return;
  if (const auto hold = block->graphs_hold.lock(); hold && block->owner && block->owner->expired())
    hold->reset();
  if (block->is_counted) pool::count_moved(block->device, block->nbytes, 0);
  block->owner.reset();
  unlist_if_unused(lock, *block);
}

bool has_given_address(const Ownership& lock, c10::StorageImpl& storage) {
  if (const GpuBlock* block = block_of(storage)) return block->given_address.has_value();
  const Holder* holder = holder_of(lock, storage);
  return holder && holder->given_address;
}

c10::DataPtr pointer_to(BlockRef block, c10::Device device, c10::Device tag) {
  const Ownership lock;
  block->mark = UINT64_MAX;
  if (block->pointers++ == 0) {
    block->device = device.index();
    if (block->is_counted) pool::count_moved(block->device, 0, block->nbytes);
  }
  void* address = block->native.get();
  return {address, block.release(), &release_block, tag};
}

void keep_alive(const c10::Storage& alias, BlockRef block) {
  internals::replace_context(*alias.unsafeGetStorageImpl(), block.release(),
                             [](void* kept) { BlockRef::reclaim(static_cast<GpuBlock*>(kept)); });
}

void note_owner(const c10::Storage& storage) {
  if (!is_on_gpu(storage)) return;
  const Ownership lock;
  if (GpuBlock* block = block_of(*storage.unsafeGetStorageImpl())) {
    block->owner = storage.getWeakStorageImpl();
    block->uses = UseTimes::of_a_birth();
    touch(lock, *block);
  }
}

void touch(const Ownership& lock, GpuBlock& block) {
  if (!block.is_linked()) gpu_blocks.listed.insert(gpu_blocks.listed.end(), block);
  block.mark = UINT64_MAX;
  ranking::note_use(lock, block);
}

void set_replica(const Ownership& lock, Holder& holder, BlockRef block) {
  block->replica_of = &holder;
  gpu_blocks.replica_bytes += block->nbytes;
  touch(lock, *block);
  set_evicted(lock, holder, false);
  holder.buffer->has_replicas = true;
  holder.replica = block.release();
}

void drop_replica(const Ownership& lock, Holder& holder) {
  if (!holder.replica) return;
  const BlockRef block = BlockRef::reclaim(std::exchange(holder.replica, nullptr));
  gpu_blocks.replica_bytes -= block->nbytes;
  block->replica_of = nullptr;
  lock.drop_later(block);
  if (block->owner) touch(lock, *block);
  unlist_if_unused(lock, *block);
}

void drop_replicas(const Ownership& lock, Holder& holder) {
  Buffer& buffer = *holder.buffer;
  ++buffer.writes;
  drop_replica(lock, holder);
  if (!holder.shares || !buffer.has_replicas) return;
  for (Holder& other : buffer.holders) {
    if (other.range.overlaps(holder.range)) drop_replica(lock, other);
  }
}

void set_evicted(const Ownership&, Holder& holder, bool is_evicted) {
  holder.has_streamed |= is_evicted;
  if (std::exchange(holder.is_evicted, is_evicted) == is_evicted) return;
  gpu_blocks.evicted_bytes += is_evicted ? holder.range.size() : -holder.range.size();
}

}  // namespace unimem
