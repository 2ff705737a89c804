// A tensor's shape, layout and flags under another device tag. Knows nothing of autograd.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include "pool/devices.h"
#include "storage/holders.h"
#include "tensor/parts.h"

namespace unimem {

using StorageMap = c10::function_ref<c10::Storage(const c10::Storage&)>;

// `source` on `device`, with each of its storages replaced by what `storage_for` makes of it. It
// shares the source's version counter, and is an inference tensor if the source is one.
at::Tensor alias_on(const at::Tensor& source, c10::Device device, StorageMap storage_for);

// The same for a sparse `source`, part by part. A defined `shell` becomes the result. It must be
// COO if the source is, and have no version counter.
using PartMap = c10::function_ref<at::Tensor(const at::Tensor&)>;
at::Tensor sparse_alias_on(const at::Tensor& source, c10::Device device, PartMap alias_of,
                           at::Tensor shell);

// A new tensor with the shape and dtype of a dense `model`, and nothing of its history.
at::Tensor same_view_on(c10::Storage storage, const at::Tensor& model);

// As alias_on(), and a joint owner of the source's bytes.
at::Tensor shared_alias(const at::Tensor& source, c10::Device device, Tie tie = Tie::Shares);

// Some kernels compute what their backward needs only if an operand requires a gradient.
inline void mirror_requires_grad(const at::Tensor& owner, const at::Tensor& alias) {
  if (owner.requires_grad() && !alias.is_inference()) alias.set_requires_grad(true);
}

// Whether two tensors read the same bytes as the same values.
inline bool same_elements(const c10::TensorImpl& a, const c10::TensorImpl& b) {
  return a.dtype() == b.dtype() && a.is_conj() == b.is_conj() && a.is_neg() == b.is_neg();
}

// Whether two dense tensors would show the same elements of one storage, which for `b` has `shift`
// more bytes at its start.
inline bool same_view(const c10::TensorImpl& a, const c10::TensorImpl& b, size_t shift = 0) {
  if (!same_elements(a, b)) return false;
  return a.sizes() == b.sizes() && a.strides() == b.strides() &&
         (b.storage_offset() - a.storage_offset()) * a.dtype().itemsize() == shift;
}

// For a tensor whose storage starts `nbytes` earlier than the one that its offset was meant for.
void shift_offset(const at::Tensor& tensor, int64_t nbytes);

// For an alias whose bytes are its own, or will be before they are written.
void give_own_version(const at::Tensor& alias);

// Gives `tensor` the shape, storage and parts of `model`, and keeps its identity.
void become(const at::Tensor& tensor, const at::Tensor& model);

// Makes a dense `alias` with no version counter what alias_on() would make of `model`, but for its
// storage.
void reshape_as_alias_of(c10::TensorImpl& alias, const c10::TensorImpl& model, c10::Device device);

// Whether nothing else reaches a dense tensor or its bytes.
inline bool is_sole_holder(const at::Tensor& result) {
  if (!is_dense(result) || result.use_count() > 1 || storage_of(result).use_count() > 1)
    return false;
  c10::StorageImpl& storage = *storage_of(result).unsafeGetStorageImpl();
  const c10::DeleterFnPtr deleter = internals::deleter_of(storage);
  return deleter != &release_holder && deleter != &internals::cow_deleter &&
         (storage.resizable() || !storage.device().is_cpu()) &&
         !result.unsafeGetTensorImpl()->autograd_meta();
}

// The same for a sparse tensor and all its parts.
bool is_sole_holder_of_parts(const at::Tensor& result);

// Changes the tag of a tensor and, if it is dense, of its storage. Nobody else may hold either.
void retag_in_place_unsafe(const at::Tensor& tensor, c10::Device device);

// Swaps one backend for another in a set of dispatch keys.
c10::DispatchKeySet keys_on(c10::DispatchKeySet keys, c10::DeviceType type);

}  // namespace unimem
