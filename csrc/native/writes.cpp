#include "native/writes.h"

#include <ATen/ops/copy_ops.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#include <unistd.h>

#include "base/audit.h"
#include "base/pending.h"
#include "base/scoped.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "native/freeing.h"
#include "native/record.h"
#include "residency/link.h"
#include "storage/host_reads.h"
#include "storage/mapped_file.h"
#include "storage/relocation.h"
#include "storage/write_hook.h"

namespace unimem::native {
namespace {

// Guarded by Lock::Ownership, but for reading the count.
auto& watched_records = *new c10::IntrusiveList<Record>();
std::atomic<size_t> watched_count{0};
uint64_t captures = 0;
// Before torch 2.13 the hook takes the context's place. See storage/write_hook.h.
auto& records_by_hook = *new ska::flat_hash_map<const void*, Record*>();

void stop_watching(const Ownership&, Record& record) {
  if (record.is_linked()) record.unlink(), --watched_count;
}

void release_record(void* context) {
  std::unique_ptr<Record> record(static_cast<Record*>(context));
  Ownership lock;
  stop_watching(lock, *record);
  record->holder().is_address_known = false;
  // torch has freed the hook first, so a new one may have its address.
  if (const auto found = records_by_hook.find(record->hook);
      found != records_by_hook.end() && found->second == record.get())
    records_by_hook.erase(found);
  lock.unlock();
  // The last op that had the old bytes has ended on this thread.
  if (const c10::Device gpu = record->engine->device();
      record->is_replaced && record->process == getpid())
    record->streams.push_back(c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu));
  free_later(std::move(record));
}

bool may_have_record(c10::StorageImpl& storage) {
  const c10::DeleterFnPtr deleter = internals::deleter_of(storage);
  return deleter == &release_record ||
         (!internals::kHasMaterializers && storage.device_type() != c10::kCPU &&
          deleter == &internals::cow_deleter);
}

Record* record_of(const Ownership&, const c10::DataPtr& bytes) {
  if (Record* record = bytes.cast_context<Record>(&release_record)) return record;
  const auto found = records_by_hook.find(bytes.get_context());
  return found == records_by_hook.end() ? nullptr : found->second;
}

Record* record_of(const Ownership& lock, c10::StorageImpl& storage) {
  return may_have_record(storage) ? record_of(lock, internals::pointer_of(storage)) : nullptr;
}

// The same, once no other thread is giving the storage other bytes.
Record* settled_record_of(Ownership& lock, c10::StorageImpl& storage) {
  wait_for_exchanges(lock, storage);
  return record_of(lock, storage);
}

using Wanted = c10::function_ref<bool(const Ownership&, const Record&)>;
thread_local bool is_copying = false;  // The copy's own read may ask for a mutable pointer.

// Any stream may be reading the old bytes, so this waits for the device, in place of the wait that
// the stock move has. Returns the engine, or null if the storage `is_wanted` no more.
Engine* move_to_stock_memory(c10::StorageImpl& storage, Wanted is_wanted, std::string_view reason) {
  Record* record = nullptr;
  Engine* engine = nullptr;
  bool may_have_writes = false;  // On any stream.
  c10::SmallVector<c10::Stream, 2> streams;
  const auto is_needed = [&](const Ownership& lock) {
    if (!(record = record_of(lock, storage)) || !is_wanted(lock, *record)) return false;
    TORCH_CHECK(
        record->process == getpid(),
        "A forked child cannot use its parent's GPU tensors. Use the \"spawn\" start method.");
    engine = record->engine, streams = record->streams, may_have_writes = !record->is_linked();
    return true;
  };
  const auto make = [&](bool) {
    if (may_have_writes) without_gil([&] { engine->synchronize_device(); });
    const Scoped copying(is_copying, true);
    const c10::StreamGuard as_a_copying_move(streams.front());
    const c10::Storage copy = stock_copy(another_reference(storage));
    audit::note_wait();
    without_gil([&] { engine->synchronize_device(); });
    return std::move(internals::pointer_of(*copy.unsafeGetStorageImpl()));
  };
  const auto when_done = [&](const Ownership& lock) {
    streams = record->streams;
    record->is_replaced = true;
    stop_watching(lock, *record);
  };
  if (!exchange_bytes(storage, {is_needed, Exchange::Patience::LeavesOldBytes, make, when_done}))
    return nullptr;
  for (const c10::Stream& named : c10::ArrayRef<c10::Stream>(streams).slice(1))
    c10::impl::VirtualGuardImpl(named.device_type())
        .recordDataPtrOnStream(storage.data_ptr(), named);
  audit::note_copy_later(reason, storage.nbytes());
  return engine;
}

bool shares_bytes(const Ownership& lock, const Record& record) {
  return !is_alone(lock, record.holder());
}

// The storages, among the watched ones, that `is_wanted`. Returns their engine, or null for none.
Engine* move_all(Wanted is_wanted, std::string_view reason) {
  std::vector<WeakStorage> found;
  for (const Ownership lock; const Record& record : watched_records) {
    if (is_wanted(lock, record)) found.push_back(*record.storage);
  }
  Engine* engine = nullptr;
  for (const WeakStorage& weak : found) {
    const auto storage = weak.lock();
    if (Engine* moved = storage ? move_to_stock_memory(*storage, is_wanted, reason) : nullptr)
      engine = moved;
  }
  return engine;
}

void leave_for_a_host_write(ByteRange written, bool must_leave) {
  if (!must_leave) return free_what_has_passed();
  const auto overlaps = [&](auto&, const Record& of) {
    return of.holder().range.overlaps(written);
  };
  // Kernels that other threads launch past the dispatcher were not kept out during the copy.
  if (Engine* engine = move_all(overlaps, kFirstWrite); engine && has_other_threads) {
    audit::note_wait();
    without_gil([&] { engine->synchronize_device(); });
  }
  wait_and_free();
}

// The stand-in for torch's hook before 2.13, which has to be taken off by hand.
bool before_hooked_write(c10::StorageImpl& storage) {
  if (!is_on_hosts_bytes(storage)) return false;
  prepare_write(storage);
  const Ownership lock;
  Record* record = record_of(lock, storage);
  if (record && !record->is_linked() && internals::deleter_of(storage) == &internals::cow_deleter) {
    internals::free_cow_context(storage.data_ptr().get_context());
    internals::replace_context(storage, record, &release_record);
    records_by_hook.erase(std::exchange(record->hook, nullptr));
  }
  return true;
}

}  // namespace

void attach(std::unique_ptr<Record> record, const c10::Storage& storage, void* handle) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const bool has_hook = record->engine->mapper().rules().handles_are_addresses;
  const Ownership lock;
  c10::DataPtr bytes;
  if (has_hook && !internals::kHasMaterializers) {
    record->hook = new internals::CowContext({record.get(), &release_record});
    records_by_hook[record->hook] = record.get();
    bytes = {handle, record->hook, &internals::cow_deleter, storage.device()};
  } else {
    bytes = {handle, record.get(), &release_record, storage.device()};
  }
  impl.set_data_ptr_noswap(std::move(bytes));
  if (has_hook) internals::set_materializer(impl, [](c10::StorageImpl* of) { prepare_write(*of); });
  record->storage = storage.getWeakStorageImpl();
  record->captures_before = captures;
  watched_records.insert(watched_records.end(), *record.release());
  ++watched_count;
}

bool is_on_hosts_bytes(c10::StorageImpl& storage) {
  return may_have_record(storage) && record_of(Ownership(), storage);
}

std::optional<ptrdiff_t> distance_to_host(c10::StorageImpl& storage) {
  const Ownership lock;
  const Record* record = record_of(lock, storage);
  if (!record) return std::nullopt;
  return reinterpret_cast<uintptr_t>(record->holder().range.begin) - record->lead -
         reinterpret_cast<uintptr_t>(storage.data());
}

void prepare_write(c10::StorageImpl& storage) {
  if (!may_have_record(storage) || is_copying) return;
  Ownership lock;
  Record* record = settled_record_of(lock, storage);
  if (!record || !record->is_linked()) return;
  if (shares_bytes(lock, *record)) lock.unlock(), free_what_has_passed(InKernel::Yes), lock.lock();
  const auto must_leave = [](const Ownership& held, const Record& written) {
    return shares_bytes(held, written) || written.is_mapped_in_file;
  };
  while ((record = settled_record_of(lock, storage)) && must_leave(lock, *record))
    lock.unlock(), move_to_stock_memory(storage, must_leave, kFirstWrite), lock.lock();
  if (!record) return;
  Buffer& buffer = *record->holder().buffer;
  if (buffer.origin == Origin::File) buffer.file->leave_file(kFirstWrite);
  const uint64_t position = buffer.queued.until;  // The unimem device may have held these bytes.
  lock.unlock();
  pending::wait_for(position);
  lock.lock();
  if ((record = record_of(lock, storage))) stop_watching(lock, *record);
}

void prepare_unseen_write(c10::StorageImpl& storage) {
  Ownership lock;
  const Record* record = record_of(lock, storage);
  if (!record || record->engine->mapper().rules().handles_are_addresses) return;
  lock.unlock();
  prepare_write(storage);
}

void note_address(c10::StorageImpl& storage, bool may_write) {
  if (!may_have_record(storage)) return;
  if (may_write) prepare_write(storage);
  if (const Ownership lock; Record* record = record_of(lock, storage))
    record->holder().is_address_known = true;
}

bool note_stream(const c10::DataPtr& bytes, c10::Stream stream) {
  if (!ask_natives_to_leave) return false;
  const Ownership lock;
  Record* record = record_of(lock, bytes);
  if (record && std::ranges::count(record->streams, stream) == 0) record->streams.push_back(stream);
  return record;
}

void prepare_sending(c10::StorageImpl& storage) {
  Ownership lock;
  Record* record = settled_record_of(lock, storage);
  if (!record) return;
  const bool must_stay = record->captures_before != captures ||
                         (record->holder().is_address_known && !record->is_linked());
  TORCH_CHECK(!must_stay,
              "This tensor came from a native move, so another process cannot open its bytes, and "
              "a graph or a kernel may have its address. Send its clone(), or move it with "
              "copy=True.");
  lock.unlock();
  move_to_stock_memory(
      storage, [](auto&, auto&) { return true; }, "result of a native move is sent to a process");
}

void copy_unseen(const c10::Storage& to, size_t offset, const c10::Storage& from) {
  const UnseenOps unseen;
  at::Tensor target = as_bytes(to, offset, from.nbytes());
  at::_ops::copy_::call(target, as_bytes(from, 0, from.nbytes()),
                        /*non_blocking=*/from.device() == to.device());
}

c10::Storage stock_copy(const c10::Storage& storage) {
  const c10::DeviceGuard on_its_device(storage.device());
  const c10::Storage copy({}, storage.nbytes(), storage.allocator(), /*resizable=*/true);
  copy_unseen(copy, 0, storage);
  return copy;
}

void prepare_capture() {
  wait_and_free();
  // Another thread's move may have come in between.
  for (Ownership lock;; lock.lock()) {
    const auto shares = [&](const Record& record) { return shares_bytes(lock, record); };
    if (open_captures > 0 || std::none_of(watched_records.begin(), watched_records.end(), shares)) {
      ++open_captures, ++captures;
      return;
    }
    lock.unlock();
    move_all(shares_bytes, "result of a native move shares its bytes at a graph's capture");
    wait_and_free();
  }
}

void prepare_move() {
  if (ask_natives_to_leave.exchange(&leave_for_a_host_write)) return free_what_has_passed();
  pthread_atfork(nullptr, nullptr, [] { ask_natives_to_leave = nullptr; });
}

bool is_any_watched() {
  if (watched_count == 0 || !may_natives_be_alone.load(std::memory_order_relaxed))
    return watched_count > 0;
  const Ownership lock;
  if (any_is_exclusive(lock)) return true;  // One of them may be getting its copy.
  may_natives_be_alone = false;
  for (auto next = watched_records.begin(); next != watched_records.end();) {
    Record& record = *next;
    ++next;
    const Buffer& buffer = *record.holder().buffer;
    if (!buffer.file && !shares_bytes(lock, record) && buffer.queued.until <= pending::finished)
      stop_watching(lock, record);
  }
  return watched_count > 0;
}

void register_writes() {
  before_native_write = &before_hooked_write;
  holder_of_native = [](const Ownership& lock, c10::StorageImpl& storage) {
    const Record* record = record_of(lock, storage);
    return record ? &record->holder() : nullptr;
  };
}

}  // namespace unimem::native
