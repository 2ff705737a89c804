// Where a tensor's bytes lie.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "base/extent.h"

namespace unimem {

// From the first byte of a part to its last, gaps included.
Extent extent_of(const at::Tensor& part);

// Whether a tensor's shape reaches beyond its storage, or its indices and values differ in number.
bool is_half_resized(const at::Tensor& tensor);

// Whether two elements of a part may lie at one address, as after expand() or unfold().
bool repeats_elements(const at::Tensor& part);

// The bytes that a copy of `tensor` would write.
size_t payload_bytes(const at::Tensor& tensor);

// A strided run of elements, in bytes.
struct ByteLayout {
  uintptr_t address;
  size_t itemsize;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

// One entry for each non-empty part. Reading it copies nothing, unlike data_ptr() on a
// copy-on-write tensor.
std::vector<ByteLayout> byte_layouts(const at::Tensor& tensor);

}  // namespace unimem
