#include "engines/regions.h"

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
  if (!entries_.empty()) regions_->release(entries_);
}

std::optional<NativeBytes> Mapping::locate(const void* address) const {
  if (!handle_) return std::nullopt;
  const size_t offset = static_cast<const char*>(address) - base_;
  if (!handle_is_address_) return NativeBytes{handle_, offset};
  return NativeBytes{static_cast<char*>(handle_) + offset, 0};
}

Regions::Regions(Mapper& mapper) : mapper_(mapper), rules_(mapper.rules()), process_(getpid()) {}

std::shared_ptr<Mapping> Regions::acquire(Extent bytes) {
  const auto refusal = [] { return std::make_shared<Mapping>(nullptr, nullptr, true); };
  if (getpid() != process_) return refusal();
  const size_t step = rules_.granule;
  const Extent range{floor_to(bytes.begin, step), ceil_to(bytes.end, step)};
  auto mapping = std::make_shared<Mapping>(nullptr, nullptr, rules_.handles_are_addresses);
  mapping->regions_ = this;

  const std::lock_guard lock(mutex_for(Lock::Engine));  // Unlocked before `mapping` dies.
  bool mapped = false;
  if (rules_.overlap == Mapper::Overlap::Allowed) {
    mapped = add(range, *mapping);
  } else if (rules_.overlap == Mapper::Overlap::Tiled) {
    // A neighbour may share the first or the last page. Those are regions of their own, so that it
    // never keeps the rest mapped after these bytes are freed.
    const char* middle = ceil_to(bytes.begin, step);
    const char* tail = std::max(middle, floor_to(bytes.end, step));
    mapped = cover({range.begin, middle}, *mapping) && cover({middle, tail}, *mapping) &&
             cover({tail, range.end}, *mapping);
  } else {
    const Entry* met = first_ending_after(range.begin);
    const bool fits = !met || met->range.contains(range) || !met->range.overlaps(range);
    mapped = fits && cover(range, *mapping);
  }
  if (!mapped) return refusal();
  mapping->base_ = mapping->entries_.front()->range.begin;
  mapping->handle_ = mapping->entries_.front()->region.handle;
  return mapping;
}

// Joins the regions that meet `range`, and maps the gaps between them.
bool Regions::cover(Extent range, Mapping& mapping) {
  while (range.begin < range.end) {
    Entry* met = first_ending_after(range.begin);
    if (met && met->range.begin <= range.begin) {
      ++met->users;
      mapping.entries_.push_back(met);
    } else if (!add({range.begin, met ? std::min(range.end, met->range.begin) : range.end},
                    mapping)) {
      return false;
    }
    range.begin = mapping.entries_.back()->range.end;
  }
  return true;
}

bool Regions::add(Extent range, Mapping& mapping) {
  const auto region = mapper_.map(range);
  if (!region) return false;
  mapping.entries_.push_back(new Entry{range, *region, 1});
  if (rules_.overlap != Mapper::Overlap::Allowed) by_end_[range.end] = mapping.entries_.back();
  return true;
}

Regions::Entry* Regions::first_ending_after(const char* address) const {
  const auto found = by_end_.upper_bound(address);
  return found == by_end_.end() ? nullptr : found->second;
}

void Regions::release(const std::vector<Entry*>& entries) {
  if (getpid() != process_) return;  // A forked child must not call the driver.
  const std::lock_guard lock(mutex_for(Lock::Engine));
  for (Entry* entry : entries) {
    if (--entry->users > 0) continue;
    if (entry->region.ours) mapper_.unmap(entry->range, entry->region.handle);
    by_end_.erase(entry->range.end);
    delete entry;
  }
}

}  // namespace unimem
