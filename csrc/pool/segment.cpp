#include "pool/segment.h"

#include <algorithm>

namespace unimem {

Segment::Segment(Arena& arena, char* base, size_t size, PageKind kind)
    : arena(arena),
      base(base),
      size(size),
      granule(granule_of(kind)),
      hugetlb(is_hugetlb(kind)),
      granules_(size / granule) {}

Segment::~Segment() {
  mappings = {};
  unpoison(base, size);
  unmap_pages(base, size);
}

size_t Segment::uncommitted(const char* data, size_t nbytes) const {
  if (committed_ == size) return 0;
  const size_t offset = data - base;
  const State* states = granules_.data();
  return granule * std::count(states + offset / granule,
                              states + (offset + nbytes - 1) / granule + 1, kUncommitted);
}

void Segment::commit(const char* data, size_t nbytes) {
  committed_ += uncommitted(data, nbytes);
  const size_t offset = data - base;
  State* states = granules_.data();
  std::replace(states + offset / granule, states + (offset + nbytes - 1) / granule + 1,
               kUncommitted, kCommitted);
}

void Segment::discard(const char* data, size_t nbytes) {
  const size_t offset = data - base;
  const size_t begin = round_up(offset, granule) / granule;
  const size_t end = (offset + nbytes) / granule;
  // A GPU would go on using the old pages, and a hugetlb page might not come back.
  if (begin >= end || !mappings.empty() || hugetlb) return;
  State* states = granules_.data();
  const size_t count = end - begin - std::count(states + begin, states + end, kUncommitted);
  if (count == 0) return;
  discard_pages(base + begin * granule, (end - begin) * granule);
  std::fill(states + begin, states + end, kUncommitted);
  committed_ -= count * granule;
}

size_t Segment::untouched() {
  size_t total = 0;
  for (auto run = granules_.begin(); !hugetlb && run != granules_.end();) {
    const auto end = std::find_if(run, granules_.end(), [&](State state) { return state != *run; });
    if (*run == kCommitted) {
      const size_t nbytes = (end - run) * granule;
      const size_t resident = resident_bytes(base + (run - granules_.begin()) * granule, nbytes);
      if (resident == nbytes) std::fill(run, end, kResident);
      total += nbytes - resident;
    }
    run = end;
  }
  return total;
}

}  // namespace unimem
