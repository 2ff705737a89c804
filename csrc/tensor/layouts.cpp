#include "tensor/layouts.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

namespace unimem {

bool has_plain_bytes(const at::Tensor& tensor) {
  using c10::DispatchKey;
  constexpr c10::DispatchKeySet wrappers(
      {DispatchKey::Python, DispatchKey::Functionalize, DispatchKey::FuncTorchGradWrapper,
       DispatchKey::FuncTorchBatched, DispatchKey::Batched, DispatchKey::BatchedNestedTensor,
       DispatchKey::MkldnnCPU});
  return !tensor.key_set().has_any(wrappers);
}

void for_each_part(const at::Tensor& tensor, c10::function_ref<void(const at::Tensor&)> visit) {
  if (tensor.is_sparse()) {
    const auto& coo = impl_as<at::SparseTensorImpl>(tensor);
    visit(coo.indices());
    visit(coo.values());
  } else if (is_compressed(tensor)) {
    const auto& csr = impl_as<at::SparseCsrTensorImpl>(tensor);
    visit(csr.compressed_indices());
    visit(csr.plain_indices());
    visit(csr.values());
  } else {
    visit(tensor);
  }
}

}  // namespace unimem
