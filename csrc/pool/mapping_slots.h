// Note [Mappings die before their bytes]
// A GPU mapping that outlived its bytes would show the old pages once the address is reused. So
// whoever owns bytes, a pool segment or a Buffer, also owns what engines have attached to
// them, and drops that first. Both go through pending::keep(), so no lock may be held.
#pragma once

#include <c10/util/SmallVector.h>

#include <memory>

namespace unimem {

class MappingSlots {
 public:
  bool empty() const { return entries_.empty(); }

  void* find(const void* key) const {
    for (const auto& [owner, value] : entries_) {
      if (owner == key) return value.get();
    }
    return nullptr;
  }

  // Returns what is attached afterwards: an earlier value stays.
  void* add(const void* key, const std::shared_ptr<void>& value) {
    if (void* earlier = find(key)) return earlier;
    return entries_.emplace_back(key, value).second.get();
  }

 private:
  c10::SmallVector<std::pair<const void*, std::shared_ptr<void>>, 2> entries_;
};

}  // namespace unimem
