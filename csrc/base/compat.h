// Every difference between the torch versions that we build against.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>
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

// From 2.13 a storage has a hook that runs before a write. Before, torch looks at the deleter.
using Materializer = void (*)(c10::StorageImpl*);

constexpr bool kHasMaterializers = UNIMEM_TORCH_AT_LEAST(2, 13);

#if UNIMEM_TORCH_AT_LEAST(2, 13)
inline bool lacks_materializer(const c10::StorageImpl& storage) {
  return !storage.has_materializer();
}
inline void set_materializer(c10::StorageImpl& storage, Materializer hook) {
  storage.clear_materializer();
  if (hook) storage.set_materializer(hook);
}
inline void torchs_materializer(c10::StorageImpl& storage) {
  c10::impl::cow::materialize_cow(&storage);
}
#else
inline bool lacks_materializer(const c10::StorageImpl&) {
  return false;
}
inline void set_materializer(c10::StorageImpl&, Materializer) {}
inline void torchs_materializer(c10::StorageImpl& storage) {
  c10::impl::cow::materialize_cow_storage(storage);
}
#endif

// Whether no other storage holds these copy-on-write bytes.
#if UNIMEM_TORCH_AT_LEAST(2, 16)
inline bool is_last_cow_holder(const c10::DataPtr& bytes) {
  return static_cast<c10::impl::cow::COWReference*>(bytes.get_context())->ctx->is_unique();
}
#else
// The count is private, but an explicit instantiation may name it.
using CowContext = c10::impl::cow::COWDeleterContext;
namespace {
int64_t holders_of(const CowContext& context);
template <auto Count>
struct RevealCount {
  friend int64_t holders_of(const CowContext& context) { return context.*Count; }
};
template struct RevealCount<&CowContext::refcount_>;

[[maybe_unused]] bool is_last_cow_holder(const c10::DataPtr& bytes) {
  return holders_of(*static_cast<const CowContext*>(bytes.get_context())) == 1;
}
}  // namespace
#endif

// Python's object for a tensor holds one reference to it, and lives as long as any other does.
template <typename Tensor>
bool has_python_object(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

// Whether a Python variable, or anything else in Python, still refers to that object.
template <typename Tensor>
bool is_reachable_from_python(const Tensor& tensor) {
  return has_python_object(tensor) &&
         !tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference();
}

// The value 1 asks for timing in every version, whether as a name of its own or as a bit.
template <typename EventFlag>
bool wants_timing(EventFlag flag) {
  return static_cast<int>(flag) & 1;
}

template <typename EventFlag>
EventFlag event_flag(bool timed) {
  return static_cast<EventFlag>(timed ? 1 : 0);
}

}  // namespace unimem::compat
