#include "storage/deferred_copy.h"

#include <cstring>

#include "base/audit.h"
#include "base/compat.h"
#include "base/contexts.h"
#include "base/locks.h"
#include "pool/allocators.h"
#include "pool/pages.h"
#include "storage/lazy_records.h"

namespace unimem {
namespace {

constexpr c10::DeleterFnPtr kLazyDeleter = &c10::impl::cow::cow_deleter;

// It looks before it copies: the CPU's resize_ replaces the bytes and leaves the hook behind.
void before_write(c10::StorageImpl* storage) {
  materialize(c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)));
}

// Returns the old share. A thread that finds no hook, or no lazy storage, finds the new bytes.
c10::DataPtr swap_in(c10::StorageImpl& storage, c10::DataPtr bytes) {
  const c10::DataPtr& old = storage.data_ptr();
  void *address = old.get(), *share = old.get_context();
  replace_address(storage, bytes.get());
  compat::set_materializer(storage, nullptr);
  replace_context(storage, bytes.release_context(), bytes.get_deleter());
  return {address, share, kLazyDeleter, storage.device()};
}

bool take_over_locked(const c10::Storage& holder) {
  c10::StorageImpl& storage = *holder.unsafeGetStorageImpl();
  if (deleter_of(storage) != kLazyDeleter) return true;
  if (!compat::is_last_lazy_holder(storage.data_ptr()) || is_lazy_in_a_file(holder)) return false;
  compat::torchs_materializer(storage);
  compat::set_materializer(storage, nullptr);
  return true;
}

}  // namespace

bool is_lazy(const c10::Storage& storage) {
  return deleter_of(*storage.unsafeGetStorageImpl()) == kLazyDeleter;
}

bool take_over(const c10::Storage& storage) {
  if (!is_lazy(storage)) return true;
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  return take_over_locked(storage);
}

void materialize(const c10::Storage& storage, std::string_view reason) {
  if (!is_lazy(storage)) return;
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  c10::Storage source;  // These two die after the lock: freeing bytes can wait for an engine.
  c10::DataPtr bytes;
  std::unique_lock lock(mutex_for(Lock::Ownership));
  if (take_over_locked(storage)) return;
  source = new_lazy_holder_unsafe(storage);
  lock.unlock();

  const size_t nbytes = source.nbytes();
  bytes = allocate_to_fill(*impl.allocator(), nbytes);
  if (nbytes > 0) std::memcpy(bytes.get(), source.data(), nbytes);

  lock.lock();
  const bool first = impl.data() == source.data() && is_lazy(storage);  // Of the racing threads.
  if (first) bytes = swap_in(impl, std::move(bytes));
  lock.unlock();
  if (is_lazy_in_a_file(source)) forget_file_pages(source.data(), nbytes);
  audit::note_unstoppable_copy(reason, nbytes);
}

c10::Storage new_lazy_holder_unsafe(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const bool was_lazy = is_lazy(storage);
  // torch asserts that exactly the lazy storages have a hook.
  if (!was_lazy) {
    compat::set_materializer(impl, nullptr);
  } else if (compat::lacks_materializer(impl)) {
    compat::set_materializer(impl, &before_write);
  }
  auto holder = c10::impl::cow::lazy_clone_storage(impl);
  if (!holder) return {};
  if (!was_lazy) compat::set_materializer(impl, &before_write);
  compat::set_materializer(*holder, &before_write);
  return c10::Storage(std::move(holder));
}

}  // namespace unimem
