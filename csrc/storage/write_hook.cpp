#include "storage/write_hook.h"

#include <c10/util/flat_hash_map.h>

#include "storage/doors.h"
#include "storage/shared_memory.h"

namespace unimem {
namespace {

void before_write(c10::StorageImpl* storage) {
  if (const Ownership lock; Holder* holder = holder_of(lock, *storage)) {
    const std::thread::id writer = std::exchange(holder->writer, std::this_thread::get_id());
    holder->has_many_writers |= writer != std::thread::id() && writer != holder->writer;
  }
  prepare_write(*storage);
}

// Before 2.13. torch wants the context that it wraps to be the address, so a table has the holder.
auto& watched = *new ska::flat_hash_map<const void*, Holder*>();

void release_watched(void* address) {
  Ownership lock;
  Holder* holder = watched.at(address);
  watched.erase(address);
  lock.unlock();
  release_holder(holder);
}

bool before_cow_write(c10::StorageImpl& storage) {
  if (storage.device_type() != c10::kCPU && before_native_write(storage)) return true;
  if (const Ownership lock; is_torchs_lazy_clone(lock, storage)) return false;
  before_write(&storage);
  const Ownership lock;
  Holder* holder = holder_behind_hook(lock, storage);
  if (!holder || internals::deleter_of(storage) != &internals::cow_deleter) return true;
  internals::free_cow_context(storage.data_ptr().get_context());
  internals::replace_context(storage, holder, &release_holder);
  watched.erase(storage.data());
  return true;
}

}  // namespace

bool can_watch_writes(const Ownership& lock, const Holder* holder, c10::StorageImpl* storage,
                      const void* address) {
  if (holder && holder->writer != std::thread::id() &&
      (holder->has_many_writers || holder->writer != std::this_thread::get_id())) {
    return false;
  }
  if (internals::kHasMaterializers) return true;
  if (storage && holder_behind_hook(lock, *storage)) return true;
  return watched.count(address) == 0 && !(storage && is_mapped_memory(storage->data_ptr()));
}

void watch_writes(const Ownership& lock, Holder& holder, c10::StorageImpl& storage) {
  if (internals::kHasMaterializers) {
    if (!internals::has_materializer(storage)) internals::set_materializer(storage, &before_write);
    return;
  }
  if (!holder.on_host() || internals::deleter_of(storage) == &internals::cow_deleter) return;
  void* address = const_cast<char*>(holder.range.begin);
  if (!holder_behind_hook(lock, storage)) watched.emplace(address, &holder);
  auto* context = new internals::CowContext({address, &release_watched});
  internals::pointer_of(storage).release_context();
  storage.set_data_ptr_noswap({address, context, &internals::cow_deleter, c10::kCPU});
}

bool watch_next_write(const Ownership& lock, const Holder* holder, c10::StorageImpl& storage) {
  if (!internals::kHasMaterializers) return true;
  if (!can_watch_writes(lock, holder, &storage, storage.data())) return false;
  if (!internals::has_materializer(storage)) internals::set_materializer(storage, &before_write);
  return true;
}

void watch_alias(c10::StorageImpl& alias) {
  internals::set_materializer(alias, &before_write);
}

Holder* holder_behind_hook(const Ownership&, c10::StorageImpl& storage) {
  if (internals::kHasMaterializers || storage.device_type() != c10::kCPU) return nullptr;
  const c10::DeleterFnPtr deleter = internals::deleter_of(storage);
  if (deleter != &internals::cow_deleter && deleter != &release_watched) return nullptr;
  const auto found = watched.find(storage.data());
  return found == watched.end() ? nullptr : found->second;
}

bool is_torchs_lazy_clone(const Ownership& lock, c10::StorageImpl& storage) {
  return internals::deleter_of(storage) == &internals::cow_deleter &&
         !holder_behind_hook(lock, storage);
}

void register_write_hook() {
  internals::rebind_cow_writes(&before_cow_write);
}

}  // namespace unimem
