// Counts the bytes that moves have put on a device and that the pool does not own.
#pragma once

#include <c10/core/Storage.h>

namespace unimem {

// Remembers a move's result without keeping it alive.
void note_adopted(const c10::Storage& storage);

// Bytes that several storages show count once.
size_t adopted_bytes(c10::Device device);

}  // namespace unimem
