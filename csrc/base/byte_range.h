#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

namespace unimem {

// A range of addresses.
struct ByteRange {
  const char* begin = nullptr;
  const char* end = nullptr;

  static ByteRange at(const void* data, size_t nbytes) {
    return {static_cast<const char*>(data), static_cast<const char*>(data) + nbytes};
  }

  size_t size() const { return end - begin; }
  bool overlaps(const ByteRange& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }
  bool contains(const ByteRange& other) const { return begin <= other.begin && other.end <= end; }
};

// Whether a storage at that address can be viewed as any dtype.
inline bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

inline ByteRange whole_pages_in(ByteRange bytes, size_t page) {
  const size_t lead = -reinterpret_cast<uintptr_t>(bytes.begin) % page;
  return ByteRange::at(bytes.begin + lead,
                       (bytes.size() - std::min(lead, bytes.size())) / page * page);
}

}  // namespace unimem
