#include "native/writes.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/copy_ops.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#include <unistd.h>

#include "base/audit.h"
#include "base/pending.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "native/freeing.h"
#include "native/record.h"
#include "residency/link.h"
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
  free_later(std::move(record));
}

bool may_have_record(c10::StorageImpl& storage) {
  const c10::DeleterFnPtr deleter = internals::deleter_of(storage);
  return deleter == &release_record ||
         (!internals::kHasMaterializers && storage.device_type() != c10::kCPU &&
          deleter == &internals::cow_deleter);
}

Record* record_of(const Ownership&, c10::StorageImpl& storage) {
  if (!may_have_record(storage)) return nullptr;
  const c10::DataPtr& bytes = internals::pointer_of(storage);
  if (Record* record = bytes.cast_context<Record>(&release_record)) return record;
  const auto found = records_by_hook.find(bytes.get_context());
  return found == records_by_hook.end() ? nullptr : found->second;
}

// The same, once no other thread is giving the storage other bytes.
Record* settled_record_of(Ownership& lock, c10::StorageImpl& storage) {
  for (;; lock.lock()) {
    Record* record = record_of(lock, storage);
    if (!record || record->copier == std::thread::id()) return record;
    if (record->copier == std::this_thread::get_id()) return nullptr;  // It is the copy's own read.
    lock.unlock(), let_other_threads_run();
  }
}

// Any stream may be reading the old bytes, so this waits for the device, in place of the wait that
// the stock move has. The lock is released.
void move_to_stock_memory(Ownership& lock, Record& record, c10::StorageImpl& storage,
                          std::string_view reason) {
  TORCH_CHECK(
      record.process == getpid(),
      "A forked child cannot use its parent's GPU tensors. Use the \"spawn\" start method.");
  Engine& engine = *record.engine;
  const c10::Device gpu = engine.device();
  const c10::impl::VirtualGuardImpl guard(gpu.type());
  const c10::Stream of_the_move = record.streams.front();
  record.copier = std::this_thread::get_id();
  lock.unlock();
  auto give_up = c10::make_scope_exit([&] {
    const Ownership held;
    record.copier = {};
  });
  const c10::Stream current = guard.getStream(gpu);
  c10::Storage copy;
  {
    const c10::StreamGuard as_a_copying_move(of_the_move);
    copy = stock_copy(another_reference(storage));
  }
  audit::note_wait();
  without_gil([&] { engine.synchronize_device(); });
  give_up.release();

  lock.lock();
  const auto streams = record.streams;
  record.streams.push_back(current);  // Another thread may have launched a read meanwhile.
  stop_watching(lock, record);
  swap_bytes(storage, internals::pointer_of(*copy.unsafeGetStorageImpl()));
  lock.unlock();
  for (const c10::Stream& named : c10::ArrayRef<c10::Stream>(streams).slice(1))
    guard.recordDataPtrOnStream(storage.data_ptr(), named);
  audit::note_copy_later(reason, storage.nbytes());
}

bool shares_bytes(const Ownership& lock, const Record& record) {
  return !is_alone(lock, record.holder());
}

// The storages, among the watched ones, that `is_wanted`. Returns their engine, or null for none.
Engine* move_all(c10::function_ref<bool(const Ownership&, const Record&)> is_wanted,
                 std::string_view reason) {
  std::vector<WeakStorage> found;
  for (const Ownership lock; const Record& record : watched_records) {
    if (is_wanted(lock, record)) found.push_back(*record.storage);
  }
  Engine* engine = nullptr;
  for (const WeakStorage& weak : found) {
    const auto storage = weak.lock();
    Ownership lock;
    Record* record = storage ? settled_record_of(lock, *storage) : nullptr;
    if (!record || !is_wanted(lock, *record)) continue;
    engine = record->engine;
    move_to_stock_memory(lock, *record, *storage, reason);
  }
  return engine;
}

void leave_for_a_host_write(ByteRange written, bool must_leave) {
  if (!must_leave) return free_what_has_passed();
  const auto overlaps = [&](auto&, const Record& of) {
    return of.holder().range.overlaps(written);
  };
  // Other threads went on launching reads of the old bytes while those were being copied.
  if (Engine* engine = move_all(overlaps, kFirstWrite)) {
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
  if (!may_have_record(storage)) return;
  Ownership lock;
  Record* record = record_of(lock, storage);
  if (!record || !record->is_linked()) return;
  if (shares_bytes(lock, *record)) lock.unlock(), free_what_has_passed(), lock.lock();
  if (!(record = settled_record_of(lock, storage))) return;
  if (shares_bytes(lock, *record) || record->is_mapped_in_file)
    return move_to_stock_memory(lock, *record, storage, kFirstWrite);
  Buffer& buffer = *record->holder().buffer;
  if (buffer.origin == Origin::File) buffer.file->leave_file(kFirstWrite);
  const uint64_t position = buffer.queued.until;  // The unimem device may have held these bytes.
  lock.unlock();
  pending::wait_for(position);
  lock.lock();
  if ((record = record_of(lock, storage))) stop_watching(lock, *record);
}

void note_address(c10::StorageImpl& storage, bool may_write) {
  if (!may_have_record(storage)) return;
  if (may_write) prepare_write(storage);
  if (const Ownership lock; Record* record = record_of(lock, storage))
    record->holder().is_address_known = true;
}

void note_stream(c10::StorageImpl& storage, c10::Stream stream) {
  if (!may_have_record(storage)) return;
  Ownership lock;
  Record* record = settled_record_of(lock, storage);
  if (record && std::ranges::count(record->streams, stream) == 0) record->streams.push_back(stream);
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
  move_to_stock_memory(lock, *record, storage, "result of a native move is sent to a process");
}

void copy_unseen(const c10::Storage& to, size_t offset, const c10::Storage& from) {
  const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set,
                                                  c10::default_excluded_set);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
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
}

}  // namespace unimem::native
