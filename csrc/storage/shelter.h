// A nameless file on Linux that takes the place of a mapped file's pages. Unlike anonymous pages it
// needs no spare addresses, it may be on a disk, and processes can share it after they have forked.
#pragma once

#include <cstddef>
#include <string>

#include "base/byte_range.h"

namespace unimem::shelter {

// These return a descriptor, or -1. The disk is that of /var/tmp, or else the one that has `file`.
int in_memory();
int on_disk(const std::string& file);

// Copies `pages` to `offset` in the shelter, and maps them privately from there, in their place.
bool move_in(int shelter, ByteRange pages, size_t offset);

// A shared shelter mirrors a file of `size` bytes. Each process has a descriptor of its own for it.
bool join(int shelter);
bool is_joined_by_others(int shelter);
// As move_in(), for unwritten pages. What another process has copied is not copied again.
bool move_in_shared(int shelter, size_t size, ByteRange pages, size_t offset);

}  // namespace unimem::shelter
