// One mapping, and the blocks that it is cut into.
#pragma once

#include <cstdint>
#include <list>
#include <optional>
#include <vector>

#include "memory/attachments.h"
#include "memory/pages.h"

namespace unimem {

class Arena;
struct Block;

// Owns a mapping and knows which of its granules have been handed out since they were last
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

  Arena& arena;
  char* const base;
  const size_t size;
  const size_t granule;
  Block* first = nullptr;
  Attachments attachments;

 private:
  std::vector<uint8_t> granules_;
  size_t committed_ = 0;
};

// A run of bytes in a segment. The blocks of a segment tile it, in a list by address.
struct Block {
  Segment* segment;
  char* data;
  size_t size;
  size_t requested = 0;  // Zero unless a caller holds the block.
  bool free = false;     // In its arena's free set, where neighbours merge.
  Block* previous = nullptr;
  Block* next = nullptr;
  std::optional<std::list<Block*>::iterator> idle_position = std::nullopt;

  bool is_whole_segment() const { return !previous && !next; }
};

}  // namespace unimem
