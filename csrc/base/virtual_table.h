// Replaces virtual functions of an object's class, by the layout of the Itanium C++ ABI.
#pragma once

#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace unimem {

// A pointer to a virtual member starts with its offset in the table, plus one on x86.
template <typename Member>
size_t slot_of(Member member) {
  size_t offset = 0;
  std::memcpy(&offset, &member, sizeof(offset));
  return offset / sizeof(void*);
}

inline void** virtual_table_of(void* object) {
  return *static_cast<void***>(object);
}

// `stock` gets the function that was there before any call can reach ours. The table's page stays
// writable, since it may have been so.
template <typename Function>
void replace_virtual(void* object, size_t slot, Function*& stock, Function* ours) {
  void** entry = virtual_table_of(object) + slot;
  const auto size = static_cast<uintptr_t>(getpagesize());
  void* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(entry) / size * size);
  TORCH_CHECK(mprotect(page, size, PROT_READ | PROT_WRITE) == 0,
              "unimem cannot reach the GPU's allocator in this build of torch. Install one of "
              "torch's official builds.");
  stock = reinterpret_cast<Function*>(*entry);
  __atomic_store_n(entry, reinterpret_cast<void*>(ours), __ATOMIC_RELEASE);
}

}  // namespace unimem
