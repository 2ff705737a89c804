// How a driver makes host memory visible to its GPU. Knows nothing of torch.
#pragma once

#include <optional>

#include "base/byte_range.h"

namespace unimem {

class Mapper {
 public:
  enum class Overlap {
    Allowed,  // Regions are independent objects, so each range gets its own.
    Refused,  // A range must lie in one region, which overlaps no other.
  };

  struct Rules {
    size_t granule = 1;  // Regions start and end on multiples of it.
    Overlap overlap = Overlap::Refused;
    bool handles_are_addresses = true;  // Otherwise they are buffer objects, used with an offset.
    bool sees_all_memory = false;       // Kernels take any host pointer, and map() is never called.
  };

  struct Region {
    void* handle;
    bool ours;  // False if someone else mapped it, and must be the one to unmap it.
  };

  virtual ~Mapper() = default;

  virtual Rules rules() const = 0;
  // Empty if the driver refuses.
  virtual std::optional<Region> map(ByteRange range) = 0;
  virtual void unmap(ByteRange range, void* handle) = 0;
};

}  // namespace unimem
