#include "storage/shared_bytes.h"

#include <c10/core/RefcountedDeleter.h>

#include <array>
#include <cstring>

#include "base/locks.h"
#include "base/pending.h"
#include "base/torch_internals.h"
#include "pool/allocators.h"
#include "storage/copy_on_write.h"
#include "storage/shared_memory.h"

namespace unimem {
namespace {

using Count = c10::RefcountedDeleterContext;

SharedBytes& bytes_of(Count& count) {
  return *static_cast<SharedBytes*>(count.other_ctx.get());
}

Count* find_count(const c10::DataPtr& data_ptr) {
  const c10::DataPtr* behind = behind_file_proxy(data_ptr);
  auto* count = (behind ? *behind : data_ptr).cast_context<Count>(&c10::refcounted_deleter);
  return count && count->other_ctx.get_deleter() == &delete_shared_bytes ? count : nullptr;
}

// make_exclusive() may be at work on another thread. It changes the context before the deleter, and
// leaves the record to be retired with the count.
Count* find_count_unlocked(const c10::Storage& storage) {
  if (!is_shared(storage)) return nullptr;
  void* context = storage.data_ptr().get_context();
  std::atomic_thread_fence(std::memory_order_acquire);
  if (!context || context == storage.data() || !is_shared(storage)) return nullptr;
  auto* count = static_cast<Count*>(context);
  return count->other_ctx.get_deleter() == &delete_shared_bytes ? count : nullptr;
}

void note_owner(SharedBytes& bytes, const c10::Storage& storage) {
  for (SharedBytes::Owner& slot : bytes.storages) {
    if (slot.get()) continue;
    slot = {storage.getWeakStorageImpl()};
    return;
  }
}

Count& install_count(c10::StorageImpl& storage) {
  const c10::DataPtr& data_ptr = storage.data_ptr();
  // Everything that can throw comes before the storage is touched.
  std::unique_ptr<FileProxy> proxy = make_file_proxy(data_ptr);
  std::unique_ptr<SharedBytes> bytes(new SharedBytes{{nullptr, data_ptr.get_deleter()}});
  auto* count = new Count(bytes.get(), &delete_shared_bytes);
  bytes.release()->original.reset(data_ptr.get_context());
  if (proxy) {
    proxy->bytes = {data_ptr.get(), count, &c10::refcounted_deleter, data_ptr.device()};
    internals::replace_context(storage, proxy.release()->as_context(), data_ptr.get_deleter());
  } else {
    internals::replace_context(storage, count, &c10::refcounted_deleter);
  }
  return *count;
}

// Note [c10's deleter races]
// c10::refcounted_deleter decrements the count and then reads it again, so two owners that let go
// at the same moment can both read zero and free twice. Only the source's storage, which we did
// not make, runs it on destruction. Ours release here: they never take the count to zero, and the
// last one frees the bytes but retires the count itself, still at one, in case the source is
// between its two steps. One case is beyond us: torch itself reallocates a `.cpu()` result while
// another thread frees the last other owner.
void retire(Count* count) {
  static std::array<std::atomic<Count*>, 1 << 14> retired;  // A deleter must not allocate.
  static std::atomic<size_t> next{0};
  delete retired[next++ % retired.size()].exchange(count);
}

void release(Count* count) {
  int owners = count->refcount.load();
  while (owners > 1) {
    if (count->refcount.compare_exchange_weak(owners, owners - 1)) return;
  }
  count->other_ctx.reset();
  retire(count);
}

class AliasStorage final : public c10::StorageImpl {
 public:
  using c10::StorageImpl::StorageImpl;
  ~AliasStorage() override { let_go(); }

  void release_resources() override {
    let_go();
    c10::StorageImpl::release_resources();
  }

 private:
  void let_go() {
    internals::DeleterContext& context = internals::context_of(*this);
    if (context && context.get_deleter() == &c10::refcounted_deleter) {
      release(static_cast<Count*>(context.release()));
    }
  }
};

// A write through an alias would reach the other copy-on-write holders, so the source parts from
// them first.
std::unique_lock<std::mutex> lock_for_sharing(const c10::Storage& source) {
  std::unique_lock lock(mutex_for(Lock::Ownership));
  while (is_cow(source)) {
    lock.unlock();
    materialize(source);
    lock.lock();
  }
  return lock;
}

c10::DataPtr add_share(const c10::Storage& source, c10::Device device) {
  const c10::DataPtr& data_ptr = source.data_ptr();
  if (!data_ptr.get()) return {nullptr, device};
  Count* count = find_count(data_ptr);
  if (!count) {
    count = &install_count(*source.unsafeGetStorageImpl());
    note_owner(bytes_of(*count), source);
  }
  ++count->refcount;
  return {data_ptr.get(), count, &c10::refcounted_deleter, device};
}

}  // namespace

void delete_shared_bytes(void* bytes) {
  std::unique_ptr<SharedBytes> dying(static_cast<SharedBytes*>(bytes));
  if (const size_t nbytes = dying->mapped_bytes) pending::keep(std::move(dying), nbytes);
}

c10::DataPtr share_bytes(const c10::Storage& source, c10::Device device) {
  const auto lock = lock_for_sharing(source);
  return add_share(source, device);
}

void drop_share(c10::DataPtr share) {
  if (share.get_context()) release(static_cast<Count*>(share.release_context()));
}

void ensure_record(const c10::Storage& storage) {
  if (!is_shared(storage)) drop_share(share_bytes(storage, storage.device()));
}

c10::Storage alias_storage(c10::DataPtr bytes, size_t nbytes, bool resizable) {
  c10::Allocator* allocator = allocator_for(bytes.device());
  return c10::Storage(c10::make_intrusive<AliasStorage>(c10::StorageImpl::use_byte_size_t(), nbytes,
                                                        std::move(bytes), allocator, resizable));
}

[[gnu::flatten, gnu::noinline]] c10::Storage share_storage(const c10::Storage& source,
                                                           c10::Device device) {
  const auto lock = lock_for_sharing(source);
  c10::Storage alias =
      alias_storage(add_share(source, device), source.nbytes(), source.resizable());
  if (void* count = alias.data_ptr().get_context()) {
    note_owner(bytes_of(*static_cast<Count*>(count)), alias);
  }
  return alias;
}

bool is_shared(const c10::Storage& storage) {
  return internals::deleter_of(*storage.unsafeGetStorageImpl()) == &c10::refcounted_deleter;
}

bool follows_versions(const c10::Storage& storage) {
  Count* count = find_count_unlocked(storage);
  return count && bytes_of(*count).follows_versions;
}

bool is_surely_private(const c10::Storage& storage) {
  Count* count = find_count_unlocked(storage);
  // Only torch's own memory is resizable.
  return count && count->refcount == 1 && storage.resizable() &&
         !bytes_of(*count).exported_from_device && !bytes_of(*count).repeated;
}

bool has_other_owners(const c10::Storage& storage) {
  if (is_surely_private(storage)) return false;
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  const Count* count = find_count(storage.data_ptr());
  return count && count->refcount > 1;
}

void with_owners(const c10::Storage& storage, c10::function_ref<void(const Owners&)> visit) {
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  Count* count = find_count(storage.data_ptr());
  if (!count) return;
  Owners owners(bytes_of(*count), count->refcount);
  int known = 0;
  for (const SharedBytes::Owner& slot : owners.bytes.storages) {
    c10::StorageImpl* owner = slot.get();
    if (!owner || owner->data_ptr().get_context() != count) continue;  // It was reallocated.
    ++known;
    if (owner == storage.unsafeGetStorageImpl()) owners.promise = slot.promise;
    if (owner->device_type() == c10::kCPU) owners.on_host.emplace_back(owner, slot.promise);
  }
  owners.all_known = known == owners.count || owners.count == 1;
  visit(owners);
}

void set_promise(const c10::Storage& storage, Promise promise) {
  static std::atomic<bool> any_made{false};  // Spares most programs a lock for each move.
  if (promise != Promise::None) any_made = true;
  if (!any_made) return;
  with_shared_bytes(storage, [&](SharedBytes& bytes) {
    for (SharedBytes::Owner& slot : bytes.storages) {
      if (promise == Promise::None || slot.get() == storage.unsafeGetStorageImpl()) {
        slot.promise = promise;
      }
    }
  });
}

void note_export(const c10::Storage& storage) {
  if (is_shared_memory(storage.data_ptr())) return;  // It counts as foreign memory already.
  ensure_record(storage);
  with_shared_bytes(storage, [&](SharedBytes& bytes) {
    bytes.exported = true;
    if (!storage.device().is_cpu()) bytes.exported_from_device = true;
  });
}

bool make_exclusive(const c10::Storage& storage) {
  // The record goes, and with it the mappings and the guard against the host's writes.
  if (is_shared(storage)) pending::wait();
  std::unique_lock lock(mutex_for(Lock::Ownership));
  Count* count = find_count(storage.data_ptr());
  if (!count) return true;
  internals::DeleterContext& original = bytes_of(*count).original;
  // Foreign and mapped memory has a context of its own, and keeps the count, which describes it.
  if (count->refcount > 1 || bytes_of(*count).exported || original.get() != storage.data()) {
    return false;
  }
  internals::replace_context(*storage.unsafeGetStorageImpl(), original.release(),
                             original.get_deleter());
  internals::set_materializer(*storage.unsafeGetStorageImpl(), nullptr);
  bytes_of(*count).mapped_bytes = 0;
  bytes_of(*count).storages = {};
  bytes_of(*count).watchers.reset();
  const MappingSlots dying = std::exchange(bytes_of(*count).mappings, {});  // After the lock.
  lock.unlock();
  retire(count);
  return true;
}

void with_shared_bytes(const c10::Storage& storage, c10::function_ref<void(SharedBytes&)> visit) {
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  if (Count* count = find_count(storage.data_ptr())) visit(bytes_of(*count));
}

void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes, size_t nbytes,
                   const void* expected) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  std::unique_lock lock(mutex_for(Lock::Ownership));
  if (impl.data() == expected) {
    std::swap(internals::pointer_of(impl), bytes);
    impl.set_nbytes(nbytes);
    internals::set_materializer(impl, nullptr);
  }
  lock.unlock();
  if (bytes.get_deleter() == &c10::refcounted_deleter) drop_share(std::move(bytes));
}

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr bytes = allocate_to_fill(*allocator_for(storage.device()), nbytes);
  if (const size_t kept = std::min(nbytes, storage.nbytes()); kept > 0 && storage.data()) {
    std::memcpy(bytes.get(), storage.data(), kept);
  }
  replace_bytes(storage, std::move(bytes), nbytes, storage.data());
}

}  // namespace unimem
