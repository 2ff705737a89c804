#include "move/wrappers.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_to_copy.h>
#include <ATen/ops/_to_copy_native.h>

#include <utility>

#include "base/library.h"

namespace unimem {
namespace {

using std::optional;

thread_local bool copies_are_moves = false;

at::Tensor to_copy(const at::Tensor& self, optional<at::ScalarType> dtype,
                   optional<at::Layout> layout, optional<c10::Device> device,
                   optional<bool> pin_memory, bool non_blocking,
                   optional<at::MemoryFormat> format) {
  if (copies_are_moves && device && *device != self.device()) {
    const InnerCopiesAreMoves not_again(false);
    return self.to(dtype, layout, device, pin_memory, non_blocking, /*copy=*/false, format);
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

}  // namespace

InnerCopiesAreMoves::InnerCopiesAreMoves(bool on) : outer_(std::exchange(copies_are_moves, on)) {}

InnerCopiesAreMoves::~InnerCopiesAreMoves() {
  copies_are_moves = outer_;
}

at::Tensor move_jagged_parts(const at::Tensor& source, c10::Device device) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const InnerCopiesAreMoves parts(true);
  return at::_to_copy(source, source.options().device(device));
}

void register_wrapper_moves() {
  kernels_for("aten", c10::DispatchKey::PrivateUse1).impl("_to_copy", TORCH_FN(to_copy));
}

}  // namespace unimem
