#include "tensor/parts.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>

#include <cmath>

#include "native/writes.h"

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
    visit(coo.indices_);  // Its accessors return copies.
    visit(coo.values_);
  } else if (is_compressed(tensor)) {
    const auto& csr = impl_as<at::SparseCsrTensorImpl>(tensor);
    visit(csr.compressed_indices());
    visit(csr.plain_indices());
    visit(csr.values());
  } else {
    visit(tensor);
  }
}

ByteRange byte_range_of(const at::Tensor& part) {
  const auto* base = static_cast<const char*>(part.storage().data());
  if (!base || part.numel() == 0) return {};
  const auto available = static_cast<int64_t>(part.storage().nbytes());
  if (part.is_nested()) return {base, base + available};
  int64_t last = part.storage_offset();
  const c10::IntArrayRef sizes = part.sizes(), strides = part.strides();
  for (size_t dim = 0; dim < sizes.size(); ++dim) last += (sizes[dim] - 1) * strides[dim];
  const auto item = static_cast<int64_t>(part.itemsize());
  // Types that pack several elements into a byte end earlier than their shape says.
  return {base + part.storage_offset() * item, base + std::min((last + 1) * item, available)};
}

double extent_of(c10::IntArrayRef sizes) {
  double extent = 1;
  for (const int64_t length : sizes) extent *= length < 0 ? INFINITY : std::max<double>(length, 1);
  return extent;
}

bool is_half_resized(const at::Tensor& tensor) {
  if (tensor.is_sparse()) {
    const auto& coo = impl_as<at::SparseTensorImpl>(tensor);
    return coo.indices().size(1) != coo.values().size(0);
  }
  if (tensor.is_nested() || !tensor.has_storage()) return false;
  if (extent_of(tensor.sizes()) >= 0x1p63) return true;
  if (tensor.numel() == 0) return false;
  // In floating point, since the shape may be one that torch refused because it overflows.
  double last = tensor.storage_offset();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    last += static_cast<double>(tensor.size(dim) - 1) * tensor.stride(dim);
  }
  return (last + 1) * tensor.itemsize() > tensor.storage().nbytes();
}

bool covers_storage(const at::Tensor& part) {
  const bool packed = part.is_nested() ? part.is_contiguous() : part.is_non_overlapping_and_dense();
  return packed && part.numel() * part.itemsize() == part.storage().nbytes();
}

size_t payload_bytes(const at::Tensor& tensor) {
  size_t total = 0;
  for_each_part(tensor, [&](const at::Tensor& part) { total += part.numel() * part.itemsize(); });
  return total;
}

std::vector<ByteLayout> byte_layouts(const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(has_plain_bytes(tensor),
                   "This tensor is a wrapper or has an opaque layout, so it has no bytes of its "
                   "own to compare. Pass the plain tensors inside it.");
  std::vector<ByteLayout> layouts;
  for_each_part(tensor, [&](const at::Tensor& part) {
    const ByteRange range = byte_range_of(part);
    if (range.begin >= range.end) return;
    ByteLayout layout{reinterpret_cast<uintptr_t>(range.begin), 1, {range.end - range.begin}, {1}};
    layout.address += native::distance_to_host(*part.storage().unsafeGetStorageImpl()).value_or(0);
    if (!part.is_nested() && !part.is_non_overlapping_and_dense()) {
      layout.itemsize = part.itemsize();
      layout.sizes = part.sizes().vec();
      layout.strides = part.strides().vec();
      for (int64_t& stride : layout.strides) stride *= static_cast<int64_t>(layout.itemsize);
    }
    layouts.push_back(std::move(layout));
  });
  return layouts;
}

}  // namespace unimem
