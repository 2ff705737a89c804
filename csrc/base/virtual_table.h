// Replaces virtual functions of one object, by the layout of the Itanium C++ ABI.
#pragma once

#include <algorithm>
#include <cstring>
#include <utility>

namespace unimem {

// A pointer to a virtual member starts with its offset in the table, plus one on x86.
template <typename Member>
size_t slot_of(Member member) {
  size_t offset = 0;
  std::memcpy(&offset, &member, sizeof(offset));
  return offset / sizeof(void*);
}

// A copy of an object's table. It must outlive the object's last call once it is installed.
class VirtualTable {
 public:
  static constexpr size_t kSlots = 96;  // CUDA's allocator has about 50.

  __attribute__((no_sanitize("address"))) explicit VirtualTable(void* object) : object_(object) {
    void* const volatile* stock = *static_cast<void***>(object) - kHeader;
    for (void*& entry : entries_) entry = *stock++;
  }

  // Returns the function that was there.
  template <typename Function>
  Function* exchange(size_t slot, Function* function) {
    void* stock = std::exchange(entries_[kHeader + slot], reinterpret_cast<void*>(function));
    return reinterpret_cast<Function*>(stock);
  }

  void install() {
    __atomic_store_n(static_cast<void***>(object_), entries_ + kHeader, __ATOMIC_RELEASE);
  }

 private:
  static constexpr size_t kHeader = 2;  // The offset to the top of the object, and its type.

  void* const object_;
  void* entries_[kHeader + kSlots];
};

}  // namespace unimem
