#include "storage/origins.h"

#include <ATen/MapAllocator.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>

#include <map>

#include "pool/allocators.h"
#include "storage/addresses.h"
#include "storage/compaction.h"
#include "storage/doors.h"
#include "storage/gpu_blocks.h"
#include "storage/shared_memory.h"

namespace unimem {
namespace {

c10::DeleterFnPtr slice_deleter = nullptr;

// From their ends to their starts. Guarded by Lock::Ownership.
auto& pinned_exports = *new std::multimap<const char*, const char*>();

struct ExportedSlice {
  internals::DeleterContext original;
  std::shared_ptr<Export> whole;
};

}  // namespace

Export::Export(const c10::Storage& storage)
    : storage_(storage.getWeakStorageImpl()), uses_(storage, Intent::Write) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  prepare_any_use(impl);
  leave_larger_buffer(impl);
  for_export(uses_);
  const Ownership lock;
  uses_.hand_to(lock, kExport);
  if (const Holder* holder = holder_of(lock, impl); holder && holder->says_it_is_pinned)
    pinned_exports.emplace(pinned_end_ = holder->range.end, holder->range.begin);
  // Tensor.numpy() is about to clear the flag. See is_torchs_own().
  if (impl.resizable() && impl.allocator() == c10::GetDefaultCPUAllocator()) {
    impl.set_allocator(host_allocator());
  }
}

bool is_in_pinned_export(const Ownership&, ByteRange bytes) {
  const auto next = pinned_exports.lower_bound(bytes.end);
  return next != pinned_exports.end() && next->second <= bytes.begin;
}

Export::~Export() {
  if (pinned_end_) {
    const Ownership lock;
    pinned_exports.erase(pinned_exports.find(pinned_end_));
  }
  uses_.end();
  if (auto alive = storage_.lock()) note_end_of_export(c10::Storage(std::move(alive)));
}

void export_slice(const c10::Storage& slice, std::shared_ptr<Export> whole) {
  c10::StorageImpl& impl = *slice.unsafeGetStorageImpl();
  if (private_file_behind(impl)) return;  // A move maps the file anew.
  const c10::DataPtr& bytes = slice.data_ptr();
  internals::replace_context(
      impl, new ExportedSlice{{bytes.get_context(), bytes.get_deleter()}, std::move(whole)},
      [](void* context) { delete static_cast<ExportedSlice*>(context); });
}

void learn_storage_slices(const c10::Storage& example) {
  slice_deleter = example.data_ptr().get_deleter();
}

c10::StorageImpl* private_file_behind(c10::StorageImpl& storage) {
  const c10::DataPtr& bytes = internals::pointer_of(storage);
  if (bytes.get_deleter() == slice_deleter) {
    return private_file_behind(*static_cast<c10::StorageImpl*>(bytes.get_context()));
  }
  return at::MapAllocator::fromDataPtr(bytes) && !is_shared_memory(bytes) ? &storage : nullptr;
}

// But for shared memory, foreign memory is never resizable. Neither is a storage that has had an
// array. One with the stock allocator may have got its array before the import. torch.load leaves
// the allocator out.
bool is_torchs_own(c10::StorageImpl& storage) {
  const c10::DataPtr& bytes = internals::pointer_of(storage);
  if (storage.resizable()) return !is_mapped_memory(bytes);
  if (dynamic_cast<at::HostAllocator*>(storage.allocator())) return true;  // It is pinned.
  c10::Allocator* const stock = c10::GetDefaultCPUAllocator();
  if (bytes.get_context() != bytes.get() || storage.allocator() == stock) return false;
  return storage.allocator() || bytes.get_deleter() == stock->raw_deleter();
}

}  // namespace unimem
