// A segment is one run of pages from the system. It is cut into blocks.
#pragma once

#include <cstdint>
#include <cstring>
#include <list>
#include <optional>
#include <set>
#include <vector>

#include "pool/mapping_slots.h"
#include "pool/pages.h"

#ifdef UNIMEM_SANITIZE
#include <sanitizer/asan_interface.h>
#endif

namespace unimem {

class Arena;
struct Block;

// Owns its pages, and knows which of its granules have been handed out since they were last
// discarded. Those are the "committed" bytes, an upper bound on what is resident.
class Segment {
 public:
  Segment(Arena& arena, char* base, size_t size, PageKind kind);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  // How many bytes commit() would add.
  size_t uncommitted(const char* data, size_t nbytes) const;
  void commit(const char* data, size_t nbytes);
  // Gives back the granules that lie wholly inside the range.
  void discard(const char* data, size_t nbytes);
  size_t committed() const { return committed_; }
  // The committed bytes that are not resident yet. It asks the kernel.
  size_t untouched();

  Arena& arena;
  char* const base;
  const size_t size;
  const size_t granule;
  const bool hugetlb;
  bool kept = false;  // The program reserved it, so the cache's bounds leave it alone.
  Block* first = nullptr;
  MappingSlots mappings;

 private:
  enum State : uint8_t { kUncommitted, kCommitted, kResident };

  std::vector<State> granules_;
  size_t committed_ = 0;
};

// A run of bytes in a segment. The blocks of a segment tile it, in a list by address.
struct Block {
  Segment* segment;
  char* data;
  size_t size;
  size_t requested = 0;   // Zero unless a caller holds the block.
  bool counted = false;   // In its device's statistics: a unimem tensor holds it.
  bool for_host = false;  // A CPU tensor may hold it, with no Buffer to say so.
  bool free = false;      // In its arena's free set, where neighbours merge.
  Block* previous = nullptr;
  Block* next = nullptr;
  std::optional<std::list<Block*>::iterator> idle_position = std::nullopt;
  // Its entries for the free set and the idle list, while it is not in them. Freeing must not
  // allocate, since it is how a program gets out of a lack of memory.
  std::set<Block*>::node_type free_entry = std::set<Block*>{this}.extract(this);
  std::list<Block*> idle_entry = {this};

  bool is_whole_segment() const { return !previous && !next; }
};

// Under AddressSanitizer, these make a use of a freed block show. torch's kernels are not
// instrumented, so the start of the block is overwritten with NaNs too.
#ifdef UNIMEM_SANITIZE
inline void poison(void* data, size_t nbytes) {
  ASAN_UNPOISON_MEMORY_REGION(data, nbytes);
  std::memset(data, 0xFF, nbytes < (1 << 20) ? nbytes : 1 << 20);
  ASAN_POISON_MEMORY_REGION(data, nbytes);
}

inline void unpoison(void* data, size_t nbytes) {
  ASAN_UNPOISON_MEMORY_REGION(data, nbytes);
}
#else
inline void poison(void*, size_t) {}
inline void unpoison(void*, size_t) {}
#endif

}  // namespace unimem
