#include "ops/overlap.h"

#include "ops/alias.h"

namespace unimem {

std::vector<ByteLayout> byte_layouts(const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(has_plain_bytes(tensor),
                   "This tensor is a wrapper or has an opaque layout, so it has no bytes of its "
                   "own to compare. Pass the plain tensors inside it.");
  std::vector<ByteLayout> layouts;
  for_each_part(tensor, [&](const at::Tensor& part) {
    const Extent extent = extent_of(part);
    if (extent.begin >= extent.end) return;
    ByteLayout layout{
        reinterpret_cast<uintptr_t>(extent.begin), 1, {extent.end - extent.begin}, {1}};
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
