// Tensor.to: decides between a retag and a copy.
#pragma once

#include <string>

namespace unimem {

// Is told the name of a mapped file, before each move that shares its bytes.
using MappedFileHandler = void (*)(const std::string& name);
void set_mapped_file_handler(MappedFileHandler handler);

void register_moves();

}  // namespace unimem
