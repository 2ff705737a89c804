// Every difference between the torch versions that we build against.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/version.h>

#include <memory>

#define UNIMEM_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace unimem::compat {

// Autograd holds a Node by shared_ptr up to 2.12 and by intrusive_ptr afterwards.
template <typename Node>
auto make_node() {
#if UNIMEM_TORCH_AT_LEAST(2, 13)
  return c10::make_intrusive<Node>();
#else
  return std::shared_ptr<Node>(new Node(), [](Node* node) { deleteNode(node); });
#endif
}

// For a storage that has new bytes. Newer versions mark copy-on-write apart from the data pointer.
template <typename StorageImpl>
void forget_lazy_copy(StorageImpl& storage) {
  if constexpr (requires { storage.clear_materializer(); }) storage.clear_materializer();
}

// Newer versions leave that mark behind when the CPU's resize_ replaces the bytes, and then assert
// at the next write. This makes a copy-on-write storage look before it copies.
inline void survive_resizing([[maybe_unused]] c10::StorageImpl& storage) {
#if __has_include(<c10/core/StorageMaterializer.h>)
  storage.clear_materializer();
  storage.set_materializer([](c10::StorageImpl* self) {
    if (c10::impl::cow::is_cow_data_ptr(self->data_ptr())) c10::impl::cow::materialize_cow(self);
  });
#endif
}

// The value 1 asks for timing in every version, whether as a name of its own or as a bit.
template <typename EventFlag>
bool wants_timing(EventFlag flag) {
  return static_cast<int>(flag) & 1;
}

}  // namespace unimem::compat
