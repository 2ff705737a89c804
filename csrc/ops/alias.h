// A tensor's shape, layout and flags under another device tag. Knows nothing of autograd.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "memory/devices.h"
#include "memory/shared_bytes.h"

namespace unimem {

using StorageMap = c10::function_ref<c10::Storage(const c10::Storage&)>;

inline bool on_unimem(const at::Tensor& tensor) {
  return tensor.key_set().has_backend(c10::BackendComponent::PrivateUse1Bit);
}

// Whether alias_on() can rebuild the tensor: dense, sparse, quantized or nested, and no wrapper.
bool has_plain_bytes(const at::Tensor& tensor);

inline bool is_dense(const at::Tensor& tensor) {
  return tensor.key_set().has_any(c10::DispatchKeySet(c10::DispatchKey::Dense));
}

// `source` on `device`, with each of its storages replaced by what `storage_for` makes of it. It
// shares the source's version counter, and is an inference tensor if the source is one.
at::Tensor alias_on(const at::Tensor& source, c10::Device device, StorageMap storage_for);

// The same, as a joint owner of the source's bytes.
at::Tensor shared_alias(const at::Tensor& source, c10::Device device);

// Some kernels compute what their backward needs only if an operand requires a gradient.
inline void mirror_requires_grad(const at::Tensor& owner, const at::Tensor& alias) {
  if (owner.requires_grad() && !alias.is_inference()) alias.set_requires_grad(true);
}

// Whether two dense tensors would show the same elements of one storage.
inline bool same_view(const at::Tensor& a, const at::Tensor& b) {
  return a.sizes() == b.sizes() && a.strides() == b.strides() &&
         a.storage_offset() == b.storage_offset() && a.dtype() == b.dtype() &&
         a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// For an alias whose bytes are its own, or will be before they are written.
void give_own_version(const at::Tensor& alias);

// Gives `tensor` the shape, storage and parts of `model`, and keeps its identity.
void become(const at::Tensor& tensor, const at::Tensor& model);

// Gives a CPU `alias` the shape and dtype of `model`, and no key above the CPU's.
void reshape_as_bare_cpu_tensor(const at::Tensor& alias, const at::Tensor& model);

inline bool is_sole_holder(const at::Tensor& result) {
  return is_dense(result) && result.use_count() == 1 && result.storage().use_count() == 1 &&
         !result.unsafeGetTensorImpl()->autograd_meta();
}

// Changes the tag of a dense tensor and of its storage. Nobody else may hold either.
void retag_in_place_unsafe(const at::Tensor& tensor, c10::Device device);

// Swaps one backend for another in a set of dispatch keys.
c10::DispatchKeySet keys_on(c10::DispatchKeySet keys, c10::DeviceType type);

// Visits the tensors that hold `tensor`'s bytes: its indices and values if it is sparse, else
// itself.
void for_each_part(const at::Tensor& tensor, c10::function_ref<void(const at::Tensor&)> visit);

// From the first byte of a part to its last, gaps included.
Extent extent_of(const at::Tensor& part);

// The bytes that a copy of `tensor` would write.
size_t payload_bytes(const at::Tensor& tensor);

}  // namespace unimem
