// The kinds of tensor, and the dense parts that each is made of.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

namespace unimem {

inline bool on_unimem(const at::Tensor& tensor) {
  return tensor.key_set().has_backend(c10::BackendComponent::PrivateUse1Bit);
}

// Whether the tensor is dense, sparse, quantized or nested, and no wrapper.
bool has_plain_bytes(const at::Tensor& tensor);

inline bool is_dense(const at::Tensor& tensor) {
  return tensor.key_set().has_any(c10::DispatchKeySet(c10::DispatchKey::Dense));
}

inline bool is_compressed(const at::Tensor& tensor) {
  return tensor.key_set().has_any(c10::DispatchKeySet(c10::DispatchKey::SparseCsr));
}

template <typename Subclass>
Subclass& impl_as(const at::Tensor& tensor) {
  return *static_cast<Subclass*>(tensor.unsafeGetTensorImpl());
}

// Visits the tensors that hold `tensor`'s bytes: its indices and values if it is sparse, else
// itself.
void for_each_part(const at::Tensor& tensor, c10::function_ref<void(const at::Tensor&)> visit);

}  // namespace unimem
