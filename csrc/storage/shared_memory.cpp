#include "storage/shared_memory.h"

#include <ATen/MapAllocator.h>
#include <libshm.h>

#include <cstring>

#include "base/audit.h"
#include "pool/allocators.h"
#include "storage/shared_bytes.h"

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

FileProxy::~FileProxy() {
  drop_share(std::move(bytes));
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

// The pointer that a storage's shared bytes first came with, without its ownership.
struct Original {
  explicit Original(const c10::Storage& storage) {
    if (!is_shared(storage)) return;
    with_shared_bytes(storage, [&](SharedBytes& bytes) {
      pointer = {const_cast<void*>(storage.data()), bytes.original.get(),
                 bytes.original.get_deleter(), c10::kCPU};
    });
  }
  ~Original() { pointer.release_context(); }

  c10::DataPtr pointer;
};

}  // namespace

bool in_shared_memory(const c10::Storage& storage) {
  return is_shared_memory(Original(storage).pointer);
}

bool can_be_sent(const c10::Storage& storage, bool by_name) {
  const Original original(storage);
  if (const auto* file = at::MapAllocator::fromDataPtr(original.pointer)) {
    return !by_name && file->fd() >= 0;
  }
  return by_name && make_file_proxy(original.pointer);
}

c10::Storage share_with_host(const c10::Storage& source) {
  const Original original(source);
  auto proxy = is_shared_memory(original.pointer) ? make_file_proxy(original.pointer) : nullptr;
  if (!proxy) return share_storage(source, c10::kCPU);
  proxy->bytes = share_bytes(source, c10::kCPU);
  c10::DataPtr mapped(original.pointer.get(), proxy.release()->as_context(),
                      original.pointer.get_deleter(), c10::kCPU);
  return {c10::Storage::use_byte_size_t(), source.nbytes(), std::move(mapped), host_allocator()};
}

void move_to_shared_memory(const c10::Storage& storage, const c10::Storage& host) {
  audit::note_copy("move to shared memory", storage.nbytes());
  std::memcpy(host.mutable_data(), storage.data(), storage.nbytes());
  replace_bytes(storage, share_bytes(host, storage.device()), storage.nbytes(), storage.data());
  storage.unsafeGetStorageImpl()->set_resizable(false);
}

}  // namespace unimem
