#include "ops/disguise.h"

#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include "base/library.h"
#include "base/scoped.h"
#include "base/torch_internals.h"
#include "bridge/arguments.h"
#include "ops/cudnn_rnn.h"
#include "ops/overrides.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

using torch::jit::Stack;

constexpr c10::DispatchKey kCatching = internals::kDisguiseKey;

struct Roles {
  c10::Device native, ours;
};
thread_local const Roles* roles = nullptr;

// A disguise's storage holds the tensor behind it.
void release_original(void* tensor) {
  c10::raw::intrusive_ptr::decref(static_cast<c10::TensorImpl*>(tensor));
}

at::Tensor original_of(const c10::Storage& storage) {
  auto* impl = storage.data_ptr().cast_context<c10::TensorImpl>(&release_original);
  if (!impl) return {};
  return at::Tensor(
      c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(impl));
}

at::Tensor disguised(const at::Tensor& tensor) {
  if (!on_unimem(tensor) || !is_dense(tensor)) return tensor;
  at::Tensor disguise = alias_on(tensor, roles->native, [&](const c10::Storage& bytes) {
    c10::DataPtr address(const_cast<void*>(bytes.data()),
                         at::Tensor(tensor).unsafeReleaseTensorImpl(), &release_original,
                         roles->native);
    return c10::Storage(c10::Storage::use_byte_size_t(), bytes.nbytes(), std::move(address));
  });
  mirror_requires_grad(tensor, disguise);
  return disguise;
}

at::Tensor undisguised(const at::Tensor& tensor) {
  const at::Tensor original = tensor.has_storage() ? original_of(tensor.storage()) : at::Tensor();
  if (!original.defined()) return tensor;
  TORCH_INTERNAL_ASSERT(same_view(*tensor.unsafeGetTensorImpl(), *original.unsafeGetTensorImpl()),
                        "a composite made a view past the dispatcher");
  return original;
}

void change_values(Stack& stack, size_t base, at::Tensor (*change)(const at::Tensor&)) {
  for (size_t i = base; i < stack.size(); ++i) change_tensors(stack[i], change);
}

// An RNN's in-place ops are on its own temporaries. So a user's `sigmoid` can serve for `sigmoid_`.
c10::OperatorHandle or_users_functional_form(const c10::OperatorHandle& op) {
  c10::OperatorName name = op.operator_name();
  name.name.pop_back();
  const auto functional = c10::Dispatcher::singleton().findSchema(name);
  return functional && is_overridden(*functional) && !is_overridden(op) ? *functional : op;
}

void catch_inner_op(const c10::OperatorHandle& op, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t base = stack->size() - schema.arguments().size();
  const std::string_view name = schema.name();
  const auto resume =
      c10::make_scope_exit([] { c10::impl::tls_set_dispatch_key_included(kCatching, true); });
  c10::impl::tls_set_dispatch_key_included(kCatching, false);
  // The first asks about the device. torch keeps the second's result for the life of the process,
  // also for the user's own GPU tensors.
  if (name == "aten::cudnn_is_acceptable" || name == "aten::_cudnn_init_dropout_state") {
    return op.callBoxed(stack);
  }

  // The caller goes on with the operand that an in-place op returns, not with our result.
  const bool in_place = !schema.returns().empty() && is_operand(schema.returns()[0]) &&
                        (*stack)[base].isTensor() && is_operand(schema.arguments()[0]);
  const at::Tensor self = in_place ? (*stack)[base].toTensor() : at::Tensor();
  change_values(*stack, base, undisguised);
  for (size_t i = base; i < stack->size(); ++i) {
    c10::IValue& argument = (*stack)[i];
    if (argument.isDevice() && argument.toDevice().type() == roles->native.type()) {
      argument = roles->ours;
    } else if (argument.isStorage()) {
      const at::Tensor original = original_of(argument.toStorage());
      if (original.defined()) argument = original.storage();
    }
  }
  if (name == "aten::_cudnn_rnn") prepare_cudnn_rnn(schema, stack->data() + base);
  (in_place && roles->native.is_meta() ? or_users_functional_form(op) : op).callBoxed(stack);
  change_values(*stack, base, disguised);
  if (in_place && !self.is_cpu()) become(self, (*stack)[base].toTensor());
}

}  // namespace

void run_in_disguise(c10::Device native, const c10::OperatorHandle& op, Stack* stack,
                     c10::DispatchKey kernel) {
  const size_t base = stack->size() - op.schema().arguments().size();
  Roles cast{native, c10::kCPU};
  for (size_t i = base; i < stack->size() && cast.ours.is_cpu(); ++i) {
    visit_tensors((*stack)[i], [&](const at::Tensor& operand) {
      if (on_unimem(operand)) cast.ours = operand.device();
    });
  }
  const Scoped in_these_roles(roles, &cast);
  const c10::DeviceGuard current(cast.native);  // cuDNN's dropout state is the current device's.
  change_values(*stack, base, disguised);
  {
    // Inside a __torch_dispatch__, the key is among those that are excluded.
    const c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard catching(keys.included_.add(kCatching),
                                                    keys.excluded_.remove(kCatching));
    op.callBoxedForDispatchKey(kernel, *stack);
  }
  change_values(*stack, base, undisguised);
}

void register_disguises() {
  kernels_for("_", kCatching)
      .fallback(torch::CppFunction::makeFromBoxedFunction<&catch_inner_op>());
}

}  // namespace unimem
