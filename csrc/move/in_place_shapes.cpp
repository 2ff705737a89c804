#include "move/in_place_shapes.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>

#include "base/library.h"
#include "base/torch_internals.h"
#include "move/view_replay.h"
#include "storage/shared_bytes.h"
#include "storage/watchers.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

using torch::jit::Stack;

const at::Tensor& self_of(const c10::OperatorHandle& op, const Stack& stack) {
  return stack[stack.size() - op.schema().arguments().size()].toTensor();
}

bool has_plain_storage(const at::Tensor& tensor) {
  return is_dense(tensor) && has_plain_bytes(tensor) && !tensor.is_nested() &&
         !tensor.is_inference() && tensor.has_storage();
}

void change_shape(const c10::OperatorHandle& op, Stack* stack) {
  const auto run = [&] { op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack); };
  const at::Tensor& operand = self_of(op, *stack);
  if (!has_plain_storage(operand)) return run();
  if (!has_other_owners(operand.storage())) {
    excuse_version(operand.storage(), operand.unsafeGetTensorImpl()->version_counter());
    return run();
  }
  // Python and the stack hold it. Anything else may be a node that needs its old shape.
  const bool unsaved =
      internals::has_python_object(operand) && operand.use_count() <= 2 + moved_views_of(operand);
  const at::Tensor self = operand;
  c10::VariableVersion version = self.unsafeGetTensorImpl()->version_counter();
  const uint32_t before = version.current_version();
  auto* view = internals::view_meta_of(self);
  const bool moved = is_moved_view(self);
  if (view && (!view->has_bw_view() || (!moved && view->get_backward_view().has_view_fn()))) {
    // torch would go on replaying such a view in its old shape.
    TORCH_CHECK(!self.requires_grad() || self.device() == self._base().device(), op.schema().name(),
                " cannot reshape a conjugate, real or complex view of a moved tensor that needs a "
                "gradient. Use the op's out-of-place form.");
    excuse_version(self.storage(), version);
    return run();
  }
  if (!unsaved) excuse_version(self.storage(), version);
  if (view) {
    if (!moved) torch::autograd::check_inplace(self, self.requires_grad());
    self.grad_fn();  // Brings it up to date.
    internals::is_view_of(*view) = false;
  }
  {
    const auto a_view_again = c10::make_scope_exit([&] {
      if (view) internals::is_view_of(*view) = true;
    });
    run();
  }
  if (unsaved) version.set_version(before);
  if (moved) replay_in_its_new_shape(self);
  // With no gradient recorded, the node still has the old shape, and has to be made again.
  if (view) view->set_attr_version(version.current_version() - !c10::GradMode::is_enabled());
}

void detach_in_place(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor& self = self_of(op, *stack);
  if (is_result_of_a_move(self)) self.unsafeGetTensorImpl()->set_autograd_meta(nullptr);
  op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
}

}  // namespace

void register_in_place_shapes() {
  for (auto key : {c10::DispatchKey::AutogradCPU, c10::DispatchKey::AutogradPrivateUse1}) {
    auto& kernels = kernels_for("aten", key);
    for (const char* name : {"as_strided_", "squeeze_", "squeeze_.dim", "squeeze_.dims", "t_",
                             "transpose_", "unsqueeze_"}) {
      kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<&change_shape>());
    }
    kernels.impl("detach_", torch::CppFunction::makeFromBoxedFunction<&detach_in_place>());
  }
}

}  // namespace unimem
