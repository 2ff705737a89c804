#include "memory/segment.h"

#include <algorithm>

namespace unimem {

Segment::Segment(Arena& arena, char* base, size_t size, PageKind kind)
    : arena(arena), base(base), size(size), granule(granule_of(kind)), granules_(size / granule) {}

Segment::~Segment() {
  attachments = {};
  unmap_pages(base, size);
}

size_t Segment::uncommitted(const char* data, size_t nbytes) const {
  if (committed_ == size) return 0;
  const size_t offset = data - base;
  const uint8_t* flags = granules_.data();
  return granule *
         std::count(flags + offset / granule, flags + (offset + nbytes - 1) / granule + 1, 0);
}

void Segment::commit(const char* data, size_t nbytes) {
  committed_ += uncommitted(data, nbytes);
  const size_t offset = data - base;
  uint8_t* flags = granules_.data();
  std::fill(flags + offset / granule, flags + (offset + nbytes - 1) / granule + 1, 1);
}

void Segment::discard(const char* data, size_t nbytes) {
  const size_t offset = data - base;
  const size_t begin = round_up(offset, granule) / granule;
  const size_t end = (offset + nbytes) / granule;
  // A GPU would go on using the old pages.
  if (begin >= end || !attachments.empty()) return;
  uint8_t* flags = granules_.data();
  const size_t count = std::count(flags + begin, flags + end, 1);
  if (count == 0) return;
  discard_pages(base + begin * granule, (end - begin) * granule);
  std::fill(flags + begin, flags + end, 0);
  committed_ -= count * granule;
}

}  // namespace unimem
