// Replaces a function of libc10 for the calls that other libraries make to it.
//
// Note [Some calls are rebound]
// torch has no hook for a few questions: whether an out-of-tree device holds the accelerator slot,
// what a device string means, whether two storages are the same bytes and, before 2.13, what to do
// ahead of a write. All are answered in libc10 and asked from other libraries, so the loader's
// table of imports is the one place where every caller can be reached.
#pragma once

#include <string_view>

namespace unimem {

// `library` is part of the file name of some loaded libraries, and `symbol` a mangled name. False
// if none of them imports it.
bool rebind_import(std::string_view library, const char* symbol, void* replacement);

}  // namespace unimem
