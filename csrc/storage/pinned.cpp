#include "storage/pinned.h"

#include <ATen/core/CachingHostAllocator.h>

#include <map>

#include "base/virtual_table.h"
#include "pool/allocators.h"

namespace unimem {
namespace {

// Guarded by Lock::Ownership.
auto& pinned_by_end = *new std::map<const char*, const Buffer*>();
bool (*stock_record_event)(at::HostAllocator*, void*, void*, c10::Stream) = nullptr;

bool record_event(at::HostAllocator* self, void* address, void* context, c10::Stream stream) {
  if (stock_record_event(self, address, context, stream)) return true;
  Ownership lock;
  const auto next = pinned_by_end.upper_bound(static_cast<const char*>(address));
  if (next == pinned_by_end.end() || next->second->range.begin > address) return false;
  context = next->second->original.get();
  lock.unlock();
  return stock_record_event(self, address, context, stream);
}

}  // namespace

bool is_from_pinned_allocator(const c10::StorageImpl& storage) {
  const c10::Allocator* allocator = storage.allocator();
  return allocator != host_allocator() && dynamic_cast<const at::HostAllocator*>(allocator);
}

void note_pinned(const Ownership&, Buffer& buffer, c10::Allocator& allocator) {
  buffer.is_pinned = true;
  if (&allocator == pinned_allocator()) return;  // Ours has no events.
  pinned_by_end[buffer.range.end] = &buffer;
  if (stock_record_event) return;  // A build of torch has one kind of GPU.
  replace_virtual(&allocator, slot_of(&at::HostAllocator::record_event), stock_record_event,
                  &record_event);
}

void forget_pinned(const Ownership&, Buffer& buffer) {
  pinned_by_end.erase(buffer.range.end);
}

}  // namespace unimem
