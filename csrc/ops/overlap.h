#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace unimem {

// A strided run of elements, in bytes.
struct ByteLayout {
  uintptr_t address;
  size_t itemsize;
  std::vector<int64_t> sizes;
  std::vector<int64_t> strides;
};

// Where a tensor's bytes lie, one entry for each non-empty part. Reading it copies nothing, unlike
// data_ptr() on a copy-on-write tensor.
std::vector<ByteLayout> byte_layouts(const at::Tensor& tensor);

}  // namespace unimem
