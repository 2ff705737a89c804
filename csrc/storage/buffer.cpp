#include "storage/buffer.h"

#include "base/pending.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "storage/compaction.h"
#include "storage/gpu_blocks.h"
#include "storage/host_reads.h"
#include "storage/pinned.h"
#include "storage/shared_memory.h"
#include "storage/vacancies.h"
#include "storage/write_hook.h"

namespace unimem {
namespace {

auto& buffers = *new c10::IntrusiveList<Buffer>();

size_t& held_on(Buffer& buffer, c10::Device device) {
  for (Buffer::OnDevice& entry : buffer.on_devices) {
    if (entry.index == device.index()) return entry.held;
  }
  return buffer.on_devices.emplace_back(Buffer::OnDevice{device.index()}).held;
}

void link(Holder& holder, Buffer& buffer) {
  if (holder.on_host()) {
    ++buffer.holders_on_host;
  } else if (holder.is_native()) {
    ++buffer.native_holders;
  } else {
    held_on(buffer, holder.device) += holder.range.size();
  }
  holder.buffer = &buffer;
  buffer.holders.insert(buffer.holders.end(), holder);
  ++buffer.holder_count;
}

// Whether it mostly keeps bytes alive that nobody holds. A file's pages are the system's to drop.
bool is_wasteful(const Buffer& buffer) {
  size_t held = 0;
  for (const Buffer::OnDevice& entry : buffer.on_devices) held += entry.held;
  return buffer.holders_on_host == 0 && 2 * held < buffer.range.size() && !buffer.file;
}

}  // namespace

void release_holder(void* context) {
  const std::unique_ptr<Holder> holder(static_cast<Holder*>(context));
  Buffer& buffer = *holder->buffer;
  Ownership lock;
  holder->unlink();
  drop_replica(lock, *holder);
  set_evicted(lock, *holder, false);
  const bool last = --buffer.holder_count == 0;
  if (holder->given_address) {
    buffer.queued.until = buffer.queued.written_until = pending::queued + 1;
    buffer.is_written_back = false, buffer.mapped = true;
  }
  if (holder->is_native()) {
    --buffer.native_holders;
  } else if (!holder->on_host()) {
    set_counted(lock, holder.get(), false);
  } else if (--buffer.holders_on_host < 2) {
    observe_twins(lock, buffer, false);
  }
  if (buffer.is_observed) observe_natives(lock, buffer);
  if (buffer.native_holders > 0) {
    may_natives_be_alone = true;
    discard_unheld_pages(lock, buffer, holder->range);
  }
  if (!last) {
    if (!is_wasteful(buffer)) return;
    // Slices that die one after another are mostly a model or a list that is being freed whole.
    const bool was_the_whole = holder->range.contains(buffer.range);
    compact_later(lock, buffer);
    lock.unlock();
    if (was_the_whole && pending::finished >= pending::queued) compact_buffers();
    return;
  }
  buffer.unlink();
  forget_compaction(lock, buffer);
  if (buffer.is_pinned) forget_pinned(lock, buffer);
  if (buffer.leaves_vacancy) vacancies.leave(buffer.range.size());
  lock.unlock();
  std::unique_ptr<Buffer> dying(&buffer);
  // See Note [Freed bytes may still be in use].
  // The pinned heap has a fence of its own, and the next eviction wants these bytes.
  if (buffer.is_written_back || !buffer.mapped || pending::finished >= buffer.queued.until) return;
  const size_t nbytes = buffer.range.size();
  const bool is_pinned = buffer.is_pinned;
  pending::keep(std::move(dying), nbytes, is_pinned);
}

Holder* holder_of(const Ownership& lock, c10::StorageImpl& storage) {
  const c10::DataPtr& bytes = internals::pointer_of(storage);
  if (bytes.get_deleter() == &release_holder) return static_cast<Holder*>(bytes.get_context());
  if (Holder* holder = holder_behind_hook(lock, storage)) return holder;
  const c10::DataPtr* behind =
      bytes.get_context() == bytes.get() ? nullptr : behind_file_proxy(bytes);
  return behind ? static_cast<Holder*>(behind->get_context()) : nullptr;
}

bool may_have_holder(c10::StorageImpl& storage) {
  const c10::DeleterFnPtr deleter = internals::deleter_of(storage);
  if (deleter == &release_holder) return true;
  if (deleter == &pool::free || deleter == &release_block) return false;
  return holder_of(Ownership(), storage);
}

Holder& ensure_holder(const Ownership& lock, const c10::Storage& source, Origin origin) {
  c10::StorageImpl& storage = *source.unsafeGetStorageImpl();
  Holder* holder = holder_of(lock, storage);
  if (!holder) {
    const c10::DataPtr& bytes = storage.data_ptr();
    const ByteRange range = ByteRange::at(bytes.get(), storage.nbytes());
    // Everything that can throw comes before the storage is touched.
    std::unique_ptr<FileProxy> proxy = make_file_proxy(bytes);
    auto buffer = std::make_unique<Buffer>(range, origin);
    holder = new Holder(range, bytes.device());
    holder->alone = true;
    buffer->original = {bytes.get_context(), bytes.get_deleter()};
    if (bytes.device().type() == kUnimem && bytes.get_deleter() != &pool::free &&
        pool::heap_of(range.begin).value_or(pool::kPinned) != pool::kPinned)
      buffer->counted_in = bytes.device().index();
    if (is_from_pinned_allocator(storage)) note_pinned(lock, *buffer, *storage.allocator());
    if (buffer->is_pinned || !holder->on_host())
      buffer->queued = {pending::queued, pending::queued};
    buffers.insert(buffers.end(), *buffer);
    link(*holder, *buffer.release());
    if (proxy) {
      proxy->bytes = pointer_to(*holder);
      internals::replace_context(storage, proxy.release()->as_context(), bytes.get_deleter());
    } else {
      internals::replace_context(storage, holder, &release_holder);
    }
    internals::set_materializer(storage, nullptr);  // The CPU's resize_ leaves an old one behind.
  }
  // torch can hand a data pointer from one storage to another.
  if (!holder->storage || internals::target_of(*holder->storage) != &storage) {
    holder->storage = source.getWeakStorageImpl();
  }
  return *holder;
}

Holder& add_holder(const Ownership&, Buffer& buffer, ByteRange range, c10::Device device) {
  auto* holder = new Holder(range, device);
  link(*holder, buffer);
  if (!buffer.is_linked()) buffers.insert(buffers.end(), buffer);
  return *holder;
}

c10::DataPtr pointer_to(Holder& holder) {
  return {const_cast<char*>(holder.range.begin), &holder, &release_holder, holder.device};
}

void recount(const Ownership&, Buffer& buffer) {
  if (buffer.original.get_deleter() == &pool::free) {
    if (!buffer.heap) buffer.heap = pool::set_on_device(buffer.original.get(), true);
    if (*buffer.heap != pool::kPinned) {
      pool::set_on_device(buffer.original.get(), held_on(buffer, {kUnimem, *buffer.heap}) > 0);
    }
  }
  for (auto& [index, held, counted] : buffer.on_devices) {
    const bool is_the_pools = index == buffer.heap || index == buffer.counted_in;
    const size_t nbytes = is_the_pools ? 0 : std::min(held, buffer.range.size());
    if (nbytes != counted) pool::count_moved(index, std::exchange(counted, nbytes), nbytes);
  }
}

void set_counted(const Ownership& lock, Holder* holder, bool is_counted) {
  if (!holder || holder->on_host() || std::exchange(holder->is_counted, is_counted) == is_counted)
    return;
  const size_t nbytes = holder->range.size();
  held_on(*holder->buffer, holder->device) += is_counted ? nbytes : -nbytes;
  recount(lock, *holder->buffer);
}

bool is_alone(const Ownership&, Holder& holder) {
  if (holder.alone) return true;
  if (holder.buffer->holder_count > kMostHoldersCompared) return false;
  for (const Holder& other : holder.buffer->holders) {
    if (&other != &holder && other.range.overlaps(holder.range)) return false;
  }
  holder.shares = false;
  return holder.alone = true;
}

c10::IntrusiveList<Buffer>& all_buffers_unsafe() {
  return buffers;
}

std::vector<ByteRange> adopted_ranges(c10::Device device) {
  std::vector<ByteRange> ranges, apart;
  for (const Ownership lock; const Buffer& buffer : buffers) {
    if (buffer.heap && *buffer.heap != pool::kPinned) continue;
    for (const Holder& holder : buffer.holders) {
      if (holder.device == device) ranges.push_back(holder.range);
    }
  }
  std::ranges::sort(ranges, {}, &ByteRange::begin);
  for (const ByteRange& range : ranges) {
    if (apart.empty() || range.begin >= apart.back().end) apart.push_back(range);
    apart.back().end = std::max(apart.back().end, range.end);
  }
  return apart;
}

}  // namespace unimem
