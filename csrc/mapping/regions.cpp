#include "mapping/regions.h"

#include <unistd.h>

#include <cstdint>

#include "base/locks.h"

namespace unimem {
namespace {

const char* floor_to(const char* address, size_t step) {
  return address - reinterpret_cast<uintptr_t>(address) % step;
}

const char* ceil_to(const char* address, size_t step) {
  return floor_to(address + step - 1, step);
}

}  // namespace

Mapping::~Mapping() {
  if (entry_) regions_->release(entry_);
}

std::optional<NativeBytes> Mapping::locate(const void* address) const {
  if (!handle_) return std::nullopt;
  const size_t offset = static_cast<const char*>(address) - base_;
  if (!handle_is_address_) return NativeBytes{handle_, offset};
  return NativeBytes{static_cast<char*>(handle_) + offset, 0};
}

Regions::Regions(Mapper& mapper) : mapper_(mapper), rules_(mapper.rules()), process_(getpid()) {}

std::shared_ptr<Mapping> Regions::acquire(ByteRange bytes) {
  const auto refusal = [] { return std::make_shared<Mapping>(nullptr, nullptr, true); };
  if (getpid() != process_) return refusal();
  const size_t step = rules_.granule;
  const ByteRange range{floor_to(bytes.begin, step), ceil_to(bytes.end, step)};
  auto mapping = std::make_shared<Mapping>(nullptr, nullptr, rules_.handles_are_addresses);
  const std::lock_guard lock(mutex_for(Lock::Engine));  // Unlocked before `mapping` dies.
  const auto met = by_end_.upper_bound(range.begin);
  Entry* entry = met == by_end_.end() ? nullptr : met->second;
  if (!entry || !entry->range.overlaps(range)) entry = add(range);
  if (!entry || !entry->range.contains(range)) return refusal();
  mapping->is_new = entry->users++ == 0 && entry->region.ours;
  mapping->regions_ = this;
  mapping->entry_ = entry;
  mapping->base_ = entry->range.begin;
  mapping->handle_ = entry->region.handle;
  return mapping;
}

size_t Regions::bytes_before_an_edge(ByteRange bytes) const {
  const std::lock_guard lock(mutex_for(Lock::Engine));
  const auto next = by_end_.upper_bound(bytes.begin);
  if (next == by_end_.end()) return bytes.size();
  const ByteRange& region = next->second->range;
  return std::min(bytes.end, bytes.begin < region.begin ? region.begin : region.end) - bytes.begin;
}

bool Regions::has_registered(const void* address) const {
  const std::lock_guard lock(mutex_for(Lock::Engine));
  const auto next = by_end_.upper_bound(static_cast<const char*>(address));
  return next != by_end_.end() && next->second->range.begin <= address && next->second->region.ours;
}

Regions::Entry* Regions::add(ByteRange range) {
  const auto region = mapper_.map(range);
  if (!region) return nullptr;
  auto* entry = new Entry{range, *region, 0};
  if (rules_.overlap == Mapper::Overlap::Refused) by_end_[range.end] = entry;
  mapped_bytes_ += range.size();
  return entry;
}

void Regions::release(Entry* entry) {
  if (getpid() != process_) return;  // A forked child must not call the driver.
  const std::lock_guard lock(mutex_for(Lock::Engine));
  if (--entry->users > 0) return;
  if (entry->region.ours) mapper_.unmap(entry->range, entry->region.handle);
  by_end_.erase(entry->range.end);
  mapped_bytes_ -= entry->range.size();
  delete entry;
}

}  // namespace unimem
