// What the system says about the pages of a private file mapping.
#pragma once

#include <string>

#include "base/byte_range.h"

namespace unimem {

ByteRange pages_around(ByteRange bytes);

// Whether the system tells which pages of a private mapping have been written. gVisor does not.
bool tells_written_pages();

// Whether every page still is the file's own, and no private copy. It allocates nothing.
bool is_unwritten(ByteRange pages);

// Takes a mapped file's pages out of this process's memory, unless some have been written.
void drop_file_pages(ByteRange bytes);

// The system's name for a mapped file: torch's may be relative, or another file's by now.
struct FileName {
  std::string path;
  uint64_t inode = 0;  // Zero if there is no file.
};

// Before Linux 6.11, this reads the list of all mappings.
FileName file_mapped_at(const void* start);

}  // namespace unimem
