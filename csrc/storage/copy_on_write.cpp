#include "storage/copy_on_write.h"

#include <c10/core/CPUAllocator.h>
#include <c10/util/flat_hash_map.h>

#include <cstring>

#include "base/audit.h"
#include "base/locks.h"
#include "base/torch_internals.h"
#include "pool/allocators.h"
#include "pool/pages.h"
#include "pool/pool.h"
#include "storage/shared_bytes.h"
#include "storage/visibility.h"

namespace unimem {
namespace {

constexpr c10::DeleterFnPtr kCowDeleter = &internals::cow_deleter;

// It looks before it copies: the CPU's resize_ replaces the bytes and leaves the hook behind.
void before_write(c10::StorageImpl* storage) {
  materialize(c10::Storage(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage)));
}

// Returns the old share. A thread that finds no hook, or no copy-on-write storage, finds the new
// bytes.
c10::DataPtr swap_in(c10::StorageImpl& storage, c10::DataPtr bytes) {
  const c10::DataPtr& old = storage.data_ptr();
  void *address = old.get(), *share = old.get_context();
  internals::replace_address(storage, bytes.get());
  internals::set_materializer(storage, nullptr);
  internals::replace_context(storage, bytes.release_context(), bytes.get_deleter());
  return {address, share, kCowDeleter, storage.device()};
}

bool take_over_locked(const c10::Storage& holder) {
  c10::StorageImpl& storage = *holder.unsafeGetStorageImpl();
  if (internals::deleter_of(storage) != kCowDeleter) return true;
  if (!internals::is_last_cow_holder(storage.data_ptr()) || is_cow_in_a_file(holder)) return false;
  internals::torchs_materializer(storage);
  internals::set_materializer(storage, nullptr);
  return true;
}

auto& cow_records = *new ska::flat_hash_map<const void*, SharedBytes*>();

void delete_cow_record(void* data) {
  std::unique_lock lock(mutex_for(Lock::CowRecords));
  SharedBytes* record = cow_records.at(data);
  cow_records.erase(data);
  lock.unlock();
  delete_shared_bytes(record);
}

// For a storage that is about to become copy-on-write. The caller holds Lock::Ownership.
void add_cow_record_unsafe(const c10::Storage& storage) {
  const c10::DataPtr& bytes = storage.data_ptr();
  const c10::DeleterFnPtr deleter = bytes.get_deleter();
  if (!bytes || bytes.get_context() != bytes.get())
    return;  // It is empty, or copy-on-write already.
  if (deleter == &pool::free || deleter == &delete_cow_record) return;
  std::unique_ptr<SharedBytes> record(new SharedBytes{{nullptr, deleter}});
  const std::lock_guard lock(mutex_for(Lock::CowRecords));
  cow_records.emplace(bytes.get(), record.get());
  record.release()->original.reset(bytes.get());
  internals::replace_context(*storage.unsafeGetStorageImpl(), bytes.get(), &delete_cow_record);
}

// The same for a slice of a mapped checkpoint. False for any other storage, and for a second slice
// at one address.
bool add_file_record_unsafe(const c10::Storage& storage) {
  const c10::DataPtr& bytes = storage.data_ptr();
  if (!is_slice_of_a_file(bytes)) return false;
  std::unique_ptr<SharedBytes> record(new SharedBytes{{nullptr, bytes.get_deleter()}});
  record->in_a_file = true;
  const std::lock_guard lock(mutex_for(Lock::CowRecords));
  if (!cow_records.emplace(bytes.get(), record.get()).second) return false;
  record.release()->original.reset(bytes.get_context());
  internals::replace_context(*storage.unsafeGetStorageImpl(), bytes.get(), &delete_cow_record);
  storage.unsafeGetStorageImpl()->set_allocator(host_allocator());
  return true;
}

// Another holder of the storage's bytes, which become copy-on-write if they were not. Null if they
// have a deleter that torch cannot wrap. The caller holds Lock::Ownership.
c10::Storage new_cow_holder_unsafe(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const bool was_cow = is_cow(storage);
  // torch asserts that exactly the copy-on-write storages have a hook.
  if (!was_cow) {
    internals::set_materializer(impl, nullptr);
  } else if (internals::lacks_materializer(impl)) {
    internals::set_materializer(impl, &before_write);
  }
  auto holder = internals::lazy_clone_storage(impl);
  if (!holder) return {};
  if (!was_cow) internals::set_materializer(impl, &before_write);
  internals::set_materializer(*holder, &before_write);
  return c10::Storage(std::move(holder));
}

c10::Storage holder_on(const c10::Storage& source, c10::Device device) {
  c10::StorageImpl& storage = *source.unsafeGetStorageImpl();
  // A storage from before the import has the stock allocator, whose copy no audit would see.
  if (storage.allocator() == c10::GetDefaultCPUAllocator()) storage.set_allocator(host_allocator());
  if (!source.device().is_cpu() || !device.is_cpu()) add_cow_record_unsafe(source);
  c10::Storage copy = new_cow_holder_unsafe(source);
  TORCH_CHECK(copy, "A tensor was shared by one thread while another moved it copy-on-write. ",
              "Finish one move before starting the other.");
  copy.unsafeGetStorageImpl()->set_resizable(true);
  if (device == source.device()) return copy;  // Its allocator may be the pinned one.
  internals::pointer_of(*copy.unsafeGetStorageImpl()).unsafe_set_device(device);
  copy.unsafeGetStorageImpl()->set_allocator(allocator_for(device));
  return copy;
}

}  // namespace

bool is_cow(const c10::Storage& storage) {
  return internals::deleter_of(*storage.unsafeGetStorageImpl()) == kCowDeleter;
}

[[gnu::noinline]] bool take_over(const c10::Storage& storage) {
  if (!is_cow(storage)) return true;
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  return take_over_locked(storage);
}

[[gnu::noinline]] void materialize(const c10::Storage& storage, std::string_view reason) {
  if (!is_cow(storage)) return;
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const audit::Span span("first write");
  c10::Storage source;  // These two die after the lock: freeing bytes can wait for an engine.
  c10::DataPtr bytes;
  std::unique_lock lock(mutex_for(Lock::Ownership));
  if (take_over_locked(storage)) return;
  source = new_cow_holder_unsafe(storage);
  lock.unlock();

  const size_t nbytes = source.nbytes();
  bytes = allocate_to_fill(*impl.allocator(), nbytes);
  if (nbytes > 0) std::memcpy(bytes.get(), source.data(), nbytes);

  lock.lock();
  const bool first = impl.data() == source.data() && is_cow(storage);  // Of the racing threads.
  if (first) bytes = swap_in(impl, std::move(bytes));
  lock.unlock();
  if (is_cow_in_a_file(source)) forget_file_pages(source.data(), nbytes);
  audit::note_unstoppable_copy(reason, nbytes);
}

// torch.load allocates as usual, but leaves its storages without an allocator.
bool is_as_loaded(const c10::Storage& storage) {
  const c10::DataPtr& bytes = storage.data_ptr();
  return !storage.allocator() && bytes.get_context() == bytes.get() &&
         bytes.get_deleter() == c10::GetDefaultCPUAllocator()->raw_deleter();
}

bool can_be_cow(const c10::Storage& storage) {
  if (is_as_loaded(storage)) {
    storage.unsafeGetStorageImpl()->set_allocator(host_allocator());
    storage.unsafeGetStorageImpl()->set_resizable(true);
  }
  if (!storage.resizable()) {  // Foreign memory never is, and Tensor.numpy() clears the flag too.
    const std::lock_guard lock(mutex_for(Lock::Ownership));
    return is_cow(storage) ? is_cow_in_a_file(storage) : add_file_record_unsafe(storage);
  }
  if (!make_exclusive(storage)) return false;
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  return is_cow(storage) || internals::has_simple_data_ptr(*storage.unsafeGetStorageImpl());
}

c10::Storage cow_copy(const c10::Storage& source, c10::Device device) {
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  return holder_on(source, device);
}

c10::Storage another_cow_holder(const c10::Storage& source, c10::Device device) {
  if (!is_cow(source)) return {};
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  return is_cow(source) ? holder_on(source, device) : c10::Storage();
}

c10::Storage eager_copy(const c10::Storage& source, c10::Device device) {
  c10::Allocator* allocator = allocator_for(device);
  c10::Storage copy(c10::Storage::use_byte_size_t(), source.nbytes(),
                    allocate_to_fill(*allocator, source.nbytes()), allocator, /*resizable=*/true);
  if (source.nbytes() > 0) std::memcpy(copy.mutable_data(), source.data(), source.nbytes());
  return copy;
}

bool is_cow_in_a_file(const c10::Storage& storage) {
  bool found = false;
  with_cow_record(storage, [&](SharedBytes& bytes) { found = bytes.in_a_file; });
  return found;
}

bool with_cow_record(const c10::Storage& storage, c10::function_ref<void(SharedBytes&)> visit) {
  const std::lock_guard lock(mutex_for(Lock::CowRecords));
  const auto found = cow_records.find(storage.data());
  if (found == cow_records.end()) return false;
  visit(*found->second);
  return true;
}

}  // namespace unimem
