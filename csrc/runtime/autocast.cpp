// Autocast with the CPU's op lists. The lists in torch's headers are CUDA's and give other results.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "bridge/values.h"
#include "ops/register.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

using c10::DispatchKey;

// The dispatcher knows which ops the CPU casts, but not to what. Any op not named here runs in
// float32.
enum class Policy { LowerPrecision, Widest, Float32 };

Policy policy_of(const std::string& op) {
  static const std::set<std::string> lower_precision = {"aten::_addmm_activation",
                                                        "aten::_convolution",
                                                        "aten::_native_multi_head_attention",
                                                        "aten::addbmm",
                                                        "aten::addmm",
                                                        "aten::baddbmm",
                                                        "aten::bmm",
                                                        "aten::conv1d",
                                                        "aten::conv2d",
                                                        "aten::conv3d",
                                                        "aten::conv_tbc",
                                                        "aten::conv_transpose1d",
                                                        "aten::conv_transpose2d",
                                                        "aten::conv_transpose3d",
                                                        "aten::linalg_vecdot",
                                                        "aten::linear",
                                                        "aten::matmul",
                                                        "aten::mkldnn_rnn_layer",
                                                        "aten::mm",
                                                        "aten::prelu",
                                                        "aten::scaled_dot_product_attention"};
  static const std::set<std::string> widest = {"aten::cat", "aten::index_copy", "aten::stack"};
  if (lower_precision.contains(op)) return Policy::LowerPrecision;
  return widest.contains(op) ? Policy::Widest : Policy::Float32;
}

// A CPU operand beside a unimem one is cast too, or the two would no longer match.
at::Tensor cast(at::ScalarType dtype, const at::Tensor& operand) {
  return at::autocast::cached_cast(dtype, operand, operand.is_cpu() ? c10::kCPU : kUnimem);
}

template <Policy kPolicy>
void run_cast(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(
      c10::DispatchKeySet({DispatchKey::AutocastPrivateUse1, DispatchKey::AutocastCPU}));
  const size_t base = stack->size() - op.schema().arguments().size();
  at::ScalarType dtype =
      kPolicy == Policy::Float32 ? at::kFloat : at::autocast::get_autocast_dtype(kUnimem);
  if (kPolicy == Policy::Widest) {
    for (size_t i = base; i < stack->size(); ++i) {
      visit_tensors((*stack)[i], [&](const at::Tensor& operand) {
        dtype = at::autocast::prioritize(dtype, operand, kUnimem);
      });
    }
  }
  for (size_t i = base; i < stack->size(); ++i) {
    change_tensors((*stack)[i], [&](const at::Tensor& operand) { return cast(dtype, operand); });
  }
  op.callBoxed(stack);
}

torch::CppFunction kernel_for(Policy policy) {
  using torch::CppFunction;
  switch (policy) {
    case Policy::LowerPrecision:
      return CppFunction::makeFromBoxedFunction<&run_cast<Policy::LowerPrecision>>();
    case Policy::Widest:
      return CppFunction::makeFromBoxedFunction<&run_cast<Policy::Widest>>();
    default:
      return CppFunction::makeFromBoxedFunction<&run_cast<Policy::Float32>>();
  }
}

}  // namespace

void register_autocast() {
  kernels_for("_", DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && name.getNamespace() == "aten" &&
        op->hasKernelForDispatchKey(DispatchKey::AutocastCPU)) {
      kernels_for("aten", DispatchKey::AutocastPrivateUse1)
          .impl(c10::toString(name).c_str(), kernel_for(policy_of(name.name)));
    }
  }
}

}  // namespace unimem
