#include "move/jagged.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_to_copy.h>
#include <ATen/ops/_to_copy_native.h>
#include <c10/util/ScopeExit.h>

#include <utility>

#include "base/library.h"

namespace unimem {
namespace {

using std::optional;

thread_local bool next_copy_is_a_move = false;

at::Tensor to_copy(const at::Tensor& self, optional<at::ScalarType> dtype,
                   optional<at::Layout> layout, optional<c10::Device> device,
                   optional<bool> pin_memory, bool non_blocking,
                   optional<at::MemoryFormat> format) {
  if (std::exchange(next_copy_is_a_move, false)) return self.to(*device);
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

}  // namespace

at::Tensor move_jagged_parts(const at::Tensor& source, c10::Device device) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto reset = c10::make_scope_exit([] { next_copy_is_a_move = false; });
  next_copy_is_a_move = true;
  return at::_to_copy(source, source.options().device(device));
}

void register_jagged_moves() {
  kernels_for("aten", c10::DispatchKey::PrivateUse1).impl("_to_copy", TORCH_FN(to_copy));
}

}  // namespace unimem
