#include "storage/shared_memory.h"

#include <ATen/MapAllocator.h>
#include <libshm.h>

#include <cstring>

#include "base/audit.h"
#include "pool/allocators.h"
#include "storage/doors.h"
#include "storage/holders.h"

namespace unimem {
namespace {

// The file_descriptor sharing strategy, and torch.from_file.
class PlainFileProxy final : public FileProxy, public at::MapAllocator {
 public:
  // A MapAllocator of size zero opens nothing, and a closed one closes nothing.
  explicit PlainFileProxy(const at::MapAllocator& real)
      : at::MapAllocator(real.filename(), real.flags(), /*size=*/0) {
    closed_ = true;
    flags_ = real.flags();
    size_ = real.size();
    fd_ = real.fd();
    base_ptr_ = real.data();
  }

  void* as_context() override { return static_cast<at::MapAllocator*>(this); }
};

// The file_system strategy. Its reference count lives in the file, so this opens the file again.
class ManagedFileProxy final : public FileProxy, public THManagedMapAllocator {
 public:
  ManagedFileProxy(const THManagedMapAllocator& real, size_t nbytes)
      : THManagedMapAllocator(real.manager_handle(), real.filename(),
                              at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_NOCREATE,
                              nbytes) {}

  void* as_context() override { return static_cast<THManagedMapAllocator*>(this); }
};

}  // namespace

bool is_mapped_memory(const c10::DataPtr& data_ptr) {
  return at::MapAllocator::fromDataPtr(data_ptr) || THManagedMapAllocator::fromDataPtr(data_ptr);
}

bool is_shared_memory(const c10::DataPtr& data_ptr) {
  const auto* file = at::MapAllocator::fromDataPtr(data_ptr);
  return file ? file->flags() & (at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_SHARED)
              : THManagedMapAllocator::fromDataPtr(data_ptr) != nullptr;
}

std::unique_ptr<FileProxy> make_file_proxy(const c10::DataPtr& data_ptr) {
  if (const auto* file = at::MapAllocator::fromDataPtr(data_ptr)) {
    return std::make_unique<PlainFileProxy>(*file);
  }
  if (const auto* managed = THManagedMapAllocator::fromDataPtr(data_ptr)) {
    try {
      // Only the count at the head of the file is used through the second mapping.
      return std::make_unique<ManagedFileProxy>(*managed, /*nbytes=*/1);
    } catch (const c10::Error&) {
      // A forked child has the mapping without a count, so its parent may have removed the file.
    }
  }
  return nullptr;
}

const c10::DataPtr* behind_file_proxy(const c10::DataPtr& data_ptr) {
  const at::MapAllocator* mapped = at::MapAllocator::fromDataPtr(data_ptr);
  if (!mapped) mapped = THManagedMapAllocator::fromDataPtr(data_ptr);
  const auto* proxy = dynamic_cast<const FileProxy*>(mapped);
  return proxy ? &proxy->bytes : nullptr;
}

namespace {

// Calls `ask` with the pointer that the storage's bytes first came with, if they may be shared.
template <typename Ask>
auto of_original(const c10::Storage& storage, const Ask& ask) {
  Ownership lock;
  const Holder* holder = holder_of(lock, *storage.unsafeGetStorageImpl());
  if (!holder || holder->is_copy) return decltype(ask(storage.data_ptr()))();
  const Original original(*holder->buffer);
  lock.unlock();
  return ask(original.pointer);
}

}  // namespace

bool in_shared_memory(const c10::Storage& storage) {
  return !is_mapped_memory(storage.data_ptr()) && of_original(storage, is_shared_memory);
}

bool can_be_sent(const c10::Storage& storage, bool by_name) {
  return of_original(storage, [&](const c10::DataPtr& original) {
    const auto* file = at::MapAllocator::fromDataPtr(original);
    return file ? !by_name && file->fd() >= 0 : by_name && make_file_proxy(original);
  });
}

c10::Storage share_with_host(const c10::Storage& source) {
  c10::Storage alias = alias_storage(source, c10::kCPU);
  of_original(source, [&](const c10::DataPtr& original) {
    auto proxy = is_shared_memory(original) ? make_file_proxy(original) : nullptr;
    if (!proxy) return false;
    c10::StorageImpl& impl = *alias.unsafeGetStorageImpl();
    const Ownership lock;
    proxy->bytes = pointer_to(*holder_of(lock, impl));
    impl.set_resizable(false);
    internals::replace_context(impl, proxy.release()->as_context(), original.get_deleter());
    return true;
  });
  return alias;
}

void move_to_shared_memory(const c10::Storage& storage, const c10::Storage& host) {
  audit::note_copy("move to shared memory", storage.nbytes());
  const c10::Storage twin = alias_storage(host, storage.device());
  Uses reading(storage, Intent::Read);
  for_host(reading);
  std::memcpy(host.mutable_data(), storage.data(), storage.nbytes());
  c10::DataPtr bytes = twin.set_data_ptr({nullptr, storage.device()});
  replace_bytes(storage, std::move(bytes), storage.nbytes(), storage.data());
  storage.unsafeGetStorageImpl()->set_resizable(false);
}

}  // namespace unimem
