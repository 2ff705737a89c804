#include "pool/numpy_allocations.h"

#include <dlfcn.h>

#include <cstdlib>
#include <exception>

#include "base/flags.h"
#include "base/imports.h"
#include "pool/pages.h"
#include "pool/pool.h"

namespace unimem::pool {
namespace {

// NumPy is C, so nothing may be thrown, not even a failed GPU's error.
template <typename Attempt>
void* with_room_for(size_t nbytes, const Attempt& attempt) noexcept {
  if (nbytes < kMiB || !flags::in_use) return attempt();
  try {
    make_room_for_host(nbytes);
    if (void* data = attempt()) return data;
    empty_cache();
  } catch (const std::exception&) {
  }
  return attempt();
}

// NumPy calls the C library's functions or, in later releases, Python's.
template <bool kIsPythons>
struct Allocations {
  static inline void* (*stock_malloc)(size_t) = nullptr;
  static inline void* (*stock_calloc)(size_t, size_t) = nullptr;
  static inline void* (*stock_realloc)(void*, size_t) = nullptr;

  static void* our_malloc(size_t nbytes) {
    return with_room_for(nbytes, [&] { return stock_malloc(nbytes); });
  }
  static void* our_calloc(size_t count, size_t size) {
    return with_room_for(count * size, [&] { return stock_calloc(count, size); });
  }
  static void* our_realloc(void* data, size_t nbytes) {
    return with_room_for(nbytes, [&] { return stock_realloc(data, nbytes); });
  }

  template <typename Function>
  static void rebind(const char* symbol, Function*& stock, Function* ours) {
    stock = reinterpret_cast<Function*>(dlsym(RTLD_DEFAULT, symbol));
    if (stock) rebind_import("_multiarray_umath", symbol, reinterpret_cast<void*>(ours));
  }

  static void rebind() {
    rebind(kIsPythons ? "PyMem_RawMalloc" : "malloc", stock_malloc, &our_malloc);
    rebind(kIsPythons ? "PyMem_RawCalloc" : "calloc", stock_calloc, &our_calloc);
    rebind(kIsPythons ? "PyMem_RawRealloc" : "realloc", stock_realloc, &our_realloc);
  }
};

}  // namespace

void give_way_to_numpy() {
  Allocations<false>::rebind();
  Allocations<true>::rebind();
}

}  // namespace unimem::pool
