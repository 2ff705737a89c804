// Counts the bytes that moves have put on a device and that the pool does not own.
#pragma once

#include <c10/core/Storage.h>

#include <vector>

#include "base/byte_range.h"

namespace unimem {

// Remembers a move's result without keeping it alive.
void note_adopted(const c10::Storage& storage);

// In order. Those that overlap are joined.
std::vector<ByteRange> adopted_ranges(c10::Device device);

}  // namespace unimem
