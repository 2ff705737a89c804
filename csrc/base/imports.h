// Replaces a function of libc10 for the calls that one of torch's other libraries makes to it.
//
// Note [Two calls are rebound]
// torch has no hook for two questions: whether an out-of-tree device holds the accelerator slot,
// and what a device string means. Both are answered in libc10 and asked from other libraries, so
// the loader's table of imports is the one place where every caller can be reached.
#pragma once

#include <cstdint>
#include <string_view>

namespace unimem {

// `library` is part of a loaded library's file name, and `symbol` a mangled name. False if that
// library does not import it.
bool rebind_import(std::string_view library, const char* symbol, void* replacement);

// Grows whenever the process loads a library.
uint64_t libraries_loaded();

}  // namespace unimem
