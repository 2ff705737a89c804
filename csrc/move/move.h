// Tensor.to: decides between a retag and a copy.
#pragma once

#include <c10/core/Storage.h>

#include <string>

namespace unimem {

// Is told the name of a mapped file, before each move that shares its bytes.
using MappedFileHandler = void (*)(const std::string& name);
void set_mapped_file_handler(MappedFileHandler handler);

void register_moves();

// Moves of whole storages, which bypass the dispatcher and so wait for the engine themselves.

// A storage on the CPU or on a unimem device, over the same bytes.
c10::Storage retag_storage(c10::Storage storage, c10::Device device);

// A CPU storage over the same bytes, which must only be read. It is no copy in any transfer mode.
c10::Storage storage_to_read(c10::Storage storage);

// See move_to_shared_memory().
void move_storage_to_shared_memory(c10::Storage storage, c10::Storage host);

}  // namespace unimem
