#pragma once

#include "engines/mapper.h"
#include "level_zero.h"
#include "pool/pages.h"

namespace unimem {

// Maps whole pages at their own address. Freeing either of two overlapping regions would unmap the
// pages for both, and a kernel may not see past the end of the region that its operand starts in.
class XpuMapper final : public Mapper {
 public:
  explicit XpuMapper(drivers::LevelZero driver) : driver_(driver) {}

  const drivers::LevelZero::Facts& facts() const { return driver_.facts(); }

  Rules rules() const override { return {.granule = base_page_size()}; }

  std::optional<Region> map(ByteRange range) override {
    void* pages = const_cast<char*>(range.begin);
    return driver_.map(pages, range.size()) ? std::optional(Region{pages, true}) : std::nullopt;
  }

  void unmap(ByteRange, void* pages) override { driver_.unmap(pages); }

 private:
  const drivers::LevelZero driver_;
};

}  // namespace unimem
