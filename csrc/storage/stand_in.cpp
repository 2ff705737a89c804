#include "storage/stand_in.h"

#include <ATen/MapAllocator.h>
#include <libshm.h>

#include "storage/shared_bytes.h"

namespace unimem {
namespace {

// The file_descriptor sharing strategy, and torch.from_file.
class FileStandIn final : public StandIn, public at::MapAllocator {
 public:
  // A MapAllocator of size zero opens nothing, and a closed one closes nothing.
  explicit FileStandIn(const at::MapAllocator& real)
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
class ManagedStandIn final : public StandIn, public THManagedMapAllocator {
 public:
  ManagedStandIn(const THManagedMapAllocator& real, size_t nbytes)
      : THManagedMapAllocator(real.manager_handle(), real.filename(),
                              at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_NOCREATE,
                              nbytes) {}

  void* as_context() override { return static_cast<THManagedMapAllocator*>(this); }
};

}  // namespace

StandIn::~StandIn() {
  drop_share(std::move(bytes));
}

bool is_shared_memory(const c10::DataPtr& data_ptr) {
  const auto* file = at::MapAllocator::fromDataPtr(data_ptr);
  return file ? file->flags() & (at::ALLOCATOR_MAPPED_SHAREDMEM | at::ALLOCATOR_MAPPED_SHARED)
              : THManagedMapAllocator::fromDataPtr(data_ptr) != nullptr;
}

std::unique_ptr<StandIn> make_stand_in(const c10::DataPtr& data_ptr) {
  if (const auto* file = at::MapAllocator::fromDataPtr(data_ptr)) {
    return std::make_unique<FileStandIn>(*file);
  }
  if (const auto* managed = THManagedMapAllocator::fromDataPtr(data_ptr)) {
    try {
      // Only the count at the head of the file is used through the second mapping.
      return std::make_unique<ManagedStandIn>(*managed, /*nbytes=*/1);
    } catch (const c10::Error&) {
      // A forked child has the mapping without a count, so its parent may have removed the file.
    }
  }
  return nullptr;
}

const c10::DataPtr* behind_stand_in(const c10::DataPtr& data_ptr) {
  const at::MapAllocator* mapped = at::MapAllocator::fromDataPtr(data_ptr);
  if (!mapped) mapped = THManagedMapAllocator::fromDataPtr(data_ptr);
  const auto* stand_in = dynamic_cast<const StandIn*>(mapped);
  return stand_in ? &stand_in->bytes : nullptr;
}

}  // namespace unimem
