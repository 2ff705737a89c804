#include "tensor/alias.h"

#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/quantized/QTensorImpl.h>

#include "base/torch_internals.h"
#include "pool/allocators.h"

namespace unimem {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;
using Impl = c10::intrusive_ptr<c10::TensorImpl>;

using internals::TensorFields;

c10::BackendComponent backend_of(c10::DeviceType type) {
  if (type == kUnimem) return c10::BackendComponent::PrivateUse1Bit;
  if (type == c10::kCPU) return c10::BackendComponent::CPUBit;
  if (type == c10::kCUDA) return c10::BackendComponent::CUDABit;
  return c10::toBackendComponent(c10::computeDispatchKey(at::kFloat, at::kStrided, type));
}

Impl dense_alias(const at::Tensor& source, StorageMap storage_for) {
  // Without autograd keys the constructor allocates no version counter.
  auto impl = c10::make_intrusive<c10::TensorImpl>(
      c10::TensorImpl::VIEW, storage_for(source.storage()), DispatchKeySet(), source.dtype());
  TensorFields::copy_generic_tensor_metadata(source.unsafeGetTensorImpl(), impl.get());
  return impl;
}

Impl quantized_alias(const at::Tensor& source, DispatchKeySet keys, StorageMap storage_for) {
  auto impl =
      c10::make_intrusive<at::QTensorImpl>(storage_for(source.storage()), keys, source.dtype(),
                                           impl_as<at::QTensorImpl>(source).quantizer());
  TensorFields::copy_generic_tensor_metadata(source.unsafeGetTensorImpl(), impl.get());
  return impl;
}

Impl nested_alias(const at::Tensor& source, DispatchKeySet keys, StorageMap storage_for) {
  const auto& nested = impl_as<at::native::NestedTensorImpl>(source);
  return c10::make_intrusive<at::native::NestedTensorImpl>(
      storage_for(source.storage()), keys, source.dtype(), nested.get_nested_sizes(),
      nested.get_nested_strides(), nested.get_storage_offsets());
}

// These constructors call ops, which are no business of autograd or of a dispatch mode.
constexpr DispatchKeySet kNotForConstructors = c10::autograd_dispatch_keyset | c10::python_ks;

Impl structured_alias(const at::Tensor& source, c10::Device device, DispatchKeySet keys,
                      StorageMap storage_for) {
  const c10::impl::ExcludeDispatchKeyGuard quiet(kNotForConstructors);
  if (source.is_quantized()) return quantized_alias(source, keys, storage_for);
  if (source.is_nested()) return nested_alias(source, keys, storage_for);
  TORCH_INTERNAL_ASSERT(is_coo_or_compressed(source), "cannot alias a tensor with ",
                        source.key_set());
  const auto alias_of = [&](const at::Tensor& part) { return alias_on(part, device, storage_for); };
  return sparse_alias_on(source, device, alias_of, /*shell=*/{}).unsafeReleaseIntrusivePtr();
}

at::Tensor new_shell(const at::Tensor& source, c10::Device device, DispatchKeySet keys) {
  const c10::impl::ExcludeDispatchKeyGuard quiet(kNotForConstructors);
  return source.is_sparse() ? at::detail::make_tensor<at::SparseTensorImpl>(keys, source.dtype())
                            : at::detail::make_tensor<at::SparseCsrTensorImpl>(
                                  keys, device, source.layout(), source.dtype());
}

}  // namespace

DispatchKeySet keys_on(DispatchKeySet keys, c10::DeviceType type) {
  constexpr DispatchKeySet autocast = c10::autocast_dispatch_keyset;
  const c10::BackendComponent backend = backend_of(type);
  const DispatchKeySet neutral(DispatchKeySet::RAW,
                               (keys - autocast).raw_repr() & ~c10::full_backend_mask);
  const DispatchKeySet tagged = neutral | DispatchKeySet(backend);
  return keys.has_any(autocast) ? tagged | c10::getAutocastRelatedKeySetFromBackend(backend)
                                : tagged;
}

at::Tensor alias_on(const at::Tensor& source, c10::Device device, StorageMap storage_for) {
  const DispatchKeySet keys = keys_on(source.key_set() - c10::python_ks, device.type());
  Impl impl = is_dense(source) ? dense_alias(source, storage_for)
                               : structured_alias(source, device, keys, storage_for);
  TensorFields::set_tag(*impl, device, keys);
  if (!source.is_inference()) {
    impl->set_version_counter(source.unsafeGetTensorImpl()->version_counter());
  }
  return at::Tensor(std::move(impl));
}

at::Tensor sparse_alias_on(const at::Tensor& source, c10::Device device, PartMap alias_of,
                           at::Tensor shell) {
  const DispatchKeySet keys = keys_on(source.key_set() - c10::python_ks, device.type());
  if (!shell.defined()) shell = new_shell(source, device, keys);
  c10::TensorImpl& impl = *shell.unsafeGetTensorImpl();
  TensorFields::set_tag(impl, device, keys);
  TensorFields::set_dtype(impl, source.dtype());
  if (source.is_sparse()) {
    auto &coo = impl_as<at::SparseTensorImpl>(source),
         &alias = impl_as<at::SparseTensorImpl>(shell);
    alias.raw_resize_(coo.sparse_dim(), coo.dense_dim(), source.sizes());
    alias.set_indices_and_values_unsafe(alias_of(coo.indices_), alias_of(coo.values_));
    alias.set_coalesced(coo.coalesced());
  } else {
    auto &csr = impl_as<at::SparseCsrTensorImpl>(source),
         &alias = impl_as<at::SparseCsrTensorImpl>(shell);
    alias.set_layout(source.layout());
    alias.set_member_tensors(alias_of(csr.compressed_indices()), alias_of(csr.plain_indices()),
                             alias_of(csr.values()), source.sizes());
  }
  if (!source.is_inference()) {
    impl.set_version_counter(source.unsafeGetTensorImpl()->version_counter());
  }
  return shell;
}

at::Tensor same_view_on(c10::Storage storage, const at::Tensor& model) {
  auto impl =
      c10::make_intrusive<c10::TensorImpl>(std::move(storage), model.key_set(), model.dtype());
  impl->set_sizes_and_strides(model.sizes(), model.strides(), model.storage_offset());
  return at::Tensor(std::move(impl));
}

at::Tensor shared_alias(const at::Tensor& source, c10::Device device, Tie tie) {
  return alias_on(source, device, [&](auto& bytes) { return alias_storage(bytes, device, tie); });
}

void shift_offset(const at::Tensor& tensor, int64_t nbytes) {
  if (nbytes == 0) [[likely]]
    return;
  const auto item = static_cast<int64_t>(tensor.itemsize());
  const int64_t offset = tensor.storage_offset() + nbytes / item;
  TORCH_CHECK(nbytes % item == 0 && offset >= 0,
              "The tensor's bytes are not aligned to its dtype.");
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
}

void give_own_version(const at::Tensor& alias) {
  if (alias.is_inference()) return;
  alias.unsafeGetTensorImpl()->set_version_counter(c10::VariableVersion(/*version=*/0));
}

void become(const at::Tensor& tensor, const at::Tensor& model) {
  tensor.unsafeGetTensorImpl()->shallow_copy_from(model.getIntrusivePtr());
  if (is_compressed(tensor)) {  // Its shallow copy leaves the parts out.
    const auto& csr = impl_as<at::SparseCsrTensorImpl>(model);
    impl_as<at::SparseCsrTensorImpl>(tensor).set_member_tensors(
        csr.compressed_indices(), csr.plain_indices(), csr.values(), model.sizes());
  }
}

void reshape_as_alias_of(c10::TensorImpl& alias, const c10::TensorImpl& model, c10::Device device) {
  TensorFields::copy_generic_tensor_metadata(&model, &alias);
  TensorFields::set_tag(alias, device, keys_on(model.key_set() - c10::python_ks, device.type()));
  if (!alias.is_inference()) alias.set_version_counter(model.version_counter());
}

bool is_sole_holder_of_parts(const at::Tensor& result) {
  if (!is_coo_or_compressed(result) || !has_plain_bytes(result) || result.use_count() > 1 ||
      result.unsafeGetTensorImpl()->autograd_meta()) {
    return false;
  }
  bool sole = true;
  for_each_part(result, [&](const at::Tensor& part) { sole = sole && is_sole_holder(part); });
  return sole;
}

void retag_in_place_unsafe(const at::Tensor& tensor, c10::Device device) {
  if (is_dense(tensor)) [[likely]] {
    c10::StorageImpl& storage = *storage_of(tensor).unsafeGetStorageImpl();
    internals::pointer_of(storage).unsafe_set_device(device);
    storage.set_allocator(allocator_for(device));
  }
  TensorFields::set_tag(*tensor.unsafeGetTensorImpl(), device,
                        keys_on(tensor.key_set(), device.type()));
}

}  // namespace unimem
