#include "move/wrappers.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/_to_copy_native.h>

#include "base/library.h"
#include "base/scoped.h"

namespace unimem {
namespace {

using std::optional;

at::Tensor to_copy(const at::Tensor& self, optional<at::ScalarType> dtype,
                   optional<at::Layout> layout, optional<c10::Device> device,
                   optional<bool> pin_memory, bool non_blocking,
                   optional<at::MemoryFormat> format) {
  if (inner_copies_are_moves && device && *device != self.device()) {
    const Scoped not_again(inner_copies_are_moves, false);
    return self.to(dtype, layout, device, pin_memory, non_blocking, /*copy=*/false, format);
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

}  // namespace

void register_wrapper_moves() {
  kernels_for("aten", c10::DispatchKey::PrivateUse1).impl("_to_copy", TORCH_FN(to_copy));
}

}  // namespace unimem
