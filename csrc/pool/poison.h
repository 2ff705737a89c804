// Under AddressSanitizer, makes a use of a freed block show. Otherwise it does nothing.
#pragma once

#include <cstring>

#ifdef UNIMEM_SANITIZE
#include <sanitizer/asan_interface.h>

namespace unimem {

// torch's kernels are not instrumented, so the start of the block is overwritten with NaNs too.
inline void poison(void* data, size_t nbytes) {
  ASAN_UNPOISON_MEMORY_REGION(data, nbytes);
  std::memset(data, 0xFF, nbytes < (1 << 20) ? nbytes : 1 << 20);
  ASAN_POISON_MEMORY_REGION(data, nbytes);
}

inline void unpoison(void* data, size_t nbytes) {
  ASAN_UNPOISON_MEMORY_REGION(data, nbytes);
}

}  // namespace unimem
#else
namespace unimem {

inline void poison(void*, size_t) {}
inline void unpoison(void*, size_t) {}

}  // namespace unimem
#endif
