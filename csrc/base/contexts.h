// Changes who owns a storage's bytes while other threads use them. Writers hold Lock::Ownership.
#pragma once

#include <c10/core/StorageImpl.h>

namespace unimem {

using Context = std::unique_ptr<void, c10::DeleterFnPtr>;

// The storage's own context, in place: move_context() only casts.
inline Context& context_of(c10::StorageImpl& storage) {
  Context&& context = storage._mutable_data_ptr_no_checks().move_context();
  return context;
}

// Other threads may be computing on the storage, so its data pointer is left alone, and the
// deleter, which deleter_of() reads without the lock, is published last.
inline void replace_context(c10::StorageImpl& storage, void* context, c10::DeleterFnPtr deleter) {
  Context& slot = context_of(storage);
  static_cast<void>(slot.release());
  slot.reset(context);
  __atomic_store_n(&slot.get_deleter(), deleter, __ATOMIC_RELEASE);
}

// Assigning a DataPtr would write the deleter too. The address is its first member.
inline void replace_address(c10::StorageImpl& storage, void* address) {
  void*& slot = *reinterpret_cast<void**>(&storage._mutable_data_ptr_no_checks());
  TORCH_INTERNAL_ASSERT(slot == storage.data());
  slot = address;
}

inline c10::DeleterFnPtr deleter_of(c10::StorageImpl& storage) {
  return __atomic_load_n(&context_of(storage).get_deleter(), __ATOMIC_ACQUIRE);
}

}  // namespace unimem
