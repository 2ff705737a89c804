#pragma once

#include "engines/mapper.h"
#include "metal.h"
#include "pool/pages.h"

namespace unimem {

// Wraps whole pages as buffers. Metal orders kernels only within one buffer, but two buffers share
// bytes only if those are foreign memory, where every op finishes before it returns.
class MpsMapper final : public Mapper {
 public:
  explicit MpsMapper(drivers::Metal driver) : driver_(driver) {}

  const drivers::Metal& driver() const { return driver_; }

  Rules rules() const override {
    return {
        .granule = base_page_size(), .overlap = Overlap::Allowed, .handles_are_addresses = false};
  }

  std::optional<Region> map(ByteRange range) override {
    void* buffer = driver_.wrap(const_cast<char*>(range.begin), range.size());
    return buffer ? std::optional(Region{buffer, true}) : std::nullopt;
  }

  void unmap(ByteRange, void* buffer) override { driver_.release(buffer); }

 private:
  const drivers::Metal driver_;
};

}  // namespace unimem
