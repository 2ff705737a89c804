// The kinds of tensor, and the dense parts that each is made of.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <vector>

#include "base/byte_range.h"

namespace unimem {

inline bool on_unimem(const at::Tensor& tensor) {
  return tensor.key_set().has_backend(c10::BackendComponent::PrivateUse1Bit);
}

// Whether the tensor is dense, sparse, quantized or nested, and no wrapper.
bool has_plain_bytes(const at::Tensor& tensor);

inline bool is_dense(const at::Tensor& tensor) {
  return tensor.key_set().has_any(c10::DispatchKeySet(c10::DispatchKey::Dense));
}

// A dense tensor's storage, without a virtual call.
inline const c10::Storage& storage_of(const at::Tensor& dense) {
  return dense.unsafeGetTensorImpl()->unsafe_storage();
}

inline bool is_compressed(const at::Tensor& tensor) {
  return tensor.key_set().has_any(c10::DispatchKeySet(c10::DispatchKey::SparseCsr));
}

inline bool is_coo_or_compressed(const at::Tensor& tensor) {
  return tensor.is_sparse() || is_compressed(tensor);
}

template <typename Subclass>
Subclass& impl_as(const at::Tensor& tensor) {
  return *static_cast<Subclass*>(tensor.unsafeGetTensorImpl());
}

// Visits the tensors that hold `tensor`'s bytes: its indices and values if it is sparse, else
// itself. They are the tensor's own members, and no copies.
void for_each_part(const at::Tensor& tensor, c10::function_ref<void(const at::Tensor&)> visit);

// Where a tensor's bytes lie.

// From the first byte of a part to its last, gaps included.
ByteRange byte_range_of(const at::Tensor& part);

// The product of the lengths, each at least one, as in a stride. Infinite if one is negative.
double extent_of(c10::IntArrayRef sizes);

// Whether a tensor's shape is impossible or reaches beyond its storage, or its indices and values
// differ in number.
bool is_half_resized(const at::Tensor& tensor);

// Whether each byte of a part's storage belongs to exactly one element.
bool covers_storage(const at::Tensor& part);

// The bytes that a copy of `tensor` would write.
size_t payload_bytes(const at::Tensor& tensor);

// A strided run of elements, in bytes.
struct ByteLayout {
  uintptr_t address;
  size_t itemsize;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

// One entry for each non-empty part.
std::vector<ByteLayout> byte_layouts(const at::Tensor& tensor);

}  // namespace unimem
