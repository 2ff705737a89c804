#include "storage/lazy_records.h"

#include <c10/util/flat_hash_map.h>

#include "base/contexts.h"
#include "base/locks.h"
#include "pool/allocators.h"
#include "pool/pool.h"
#include "storage/visibility.h"

namespace unimem {
namespace {

auto& lazy_records = *new ska::flat_hash_map<const void*, SharedBytes*>();

void delete_lazy_record(void* data) {
  std::unique_lock lock(mutex_for(Lock::LazyRecords));
  SharedBytes* record = lazy_records.at(data);
  lazy_records.erase(data);
  lock.unlock();
  delete_shared_bytes(record);
}

}  // namespace

void add_lazy_record_unsafe(const c10::Storage& storage) {
  const c10::DataPtr& bytes = storage.data_ptr();
  const c10::DeleterFnPtr deleter = bytes.get_deleter();
  if (!bytes || bytes.get_context() != bytes.get()) return;  // It is empty, or lazy already.
  if (deleter == &pool::free || deleter == &delete_lazy_record) return;
  std::unique_ptr<SharedBytes> record(new SharedBytes{{nullptr, deleter}});
  const std::lock_guard lock(mutex_for(Lock::LazyRecords));
  lazy_records.emplace(bytes.get(), record.get());
  record.release()->original.reset(bytes.get());
  replace_context(*storage.unsafeGetStorageImpl(), bytes.get(), &delete_lazy_record);
}

bool adopt_file_slice_unsafe(const c10::Storage& storage) {
  const c10::DataPtr& bytes = storage.data_ptr();
  if (!is_slice_of_a_file(bytes)) return false;
  std::unique_ptr<SharedBytes> record(new SharedBytes{{nullptr, bytes.get_deleter()}});
  record->in_a_file = true;
  const std::lock_guard lock(mutex_for(Lock::LazyRecords));
  if (!lazy_records.emplace(bytes.get(), record.get()).second) return false;
  record.release()->original.reset(bytes.get_context());
  replace_context(*storage.unsafeGetStorageImpl(), bytes.get(), &delete_lazy_record);
  storage.unsafeGetStorageImpl()->set_allocator(host_allocator());
  return true;
}

bool is_lazy_in_a_file(const c10::Storage& storage) {
  bool found = false;
  with_lazy_record(storage, [&](SharedBytes& bytes) { found = bytes.in_a_file; });
  return found;
}

bool with_lazy_record(const c10::Storage& storage, c10::function_ref<void(SharedBytes&)> visit) {
  const std::lock_guard lock(mutex_for(Lock::LazyRecords));
  const auto found = lazy_records.find(storage.data());
  if (found == lazy_records.end()) return false;
  visit(*found->second);
  return true;
}

}  // namespace unimem
