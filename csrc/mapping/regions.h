// Shares a driver's regions among the ranges that need them, within the driver's rules.
#pragma once

#include <atomic>
#include <map>
#include <memory>

#include "engines/mapper.h"

namespace unimem {

// Where an engine's kernels find a host address.
struct NativeBytes {
  void* handle;   // A native storage's data pointer: an address, or a buffer object.
  size_t offset;  // From the start of that storage.
};

class Regions;

// Keeps a range mapped. It must die before the bytes do, and after the last kernel on them.
class Mapping {
 public:
  // For bytes that are mapped by other means, or with a null `handle`, not at all.
  Mapping(const char* base, void* handle, bool handle_is_address)
      : base_(base), handle_(handle), handle_is_address_(handle_is_address) {}
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // Empty if the driver refused the range.
  std::optional<NativeBytes> locate(const void* address) const;
  bool is_our_registration() const { return entry_ && entry_->region.ours && handle_is_address_; }

  bool is_anothers() const { return entry_ && !entry_->region.ours; }

  bool is_new = false;  // The driver made a region for it.

 private:
  friend class Regions;
  struct Entry {
    ByteRange range;
    Mapper::Region region;
    int users;
  };

  const char* base_;
  void* handle_;
  bool handle_is_address_;
  Regions* regions_ = nullptr;
  Entry* entry_ = nullptr;
};

class Regions {
 public:
  explicit Regions(Mapper& mapper);

  // Never null: a refusal is a mapping that locates nothing.
  std::shared_ptr<Mapping> acquire(ByteRange bytes);

  size_t bytes_before_an_edge(ByteRange bytes) const;
  bool has_registered(const void* address) const;
  size_t mapped_bytes() const { return mapped_bytes_; }

 private:
  friend class Mapping;
  using Entry = Mapping::Entry;

  Entry* add(ByteRange range);
  void release(Entry* entry);

  Mapper& mapper_;
  const Mapper::Rules rules_;
  const int process_;
  std::atomic<size_t> mapped_bytes_{0};
  std::map<const char*, Entry*> by_end_;  // Unused where overlap is allowed.
};

}  // namespace unimem
