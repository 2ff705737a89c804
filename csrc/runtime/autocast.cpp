// Autocast with the op lists of the device that the program means: under redirect() the GPU that it
// was written for, and otherwise the active engine's.
#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <set>

#include "bridge/arguments.h"
#include "engines/registry.h"
#include "ops/other_libraries.h"
#include "ops/register.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

using c10::DispatchKey;

// The dispatcher knows which ops a device casts, but not to what. Any op not named below runs in
// float32.
enum class Policy { LowerPrecision, Widest, Float32, Float32Result };

Policy cpu_policy(const std::string& op) {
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

// torch's headers have CUDA's lists, from which the other GPUs' are drawn.
Policy gpu_policy(const std::string& op) {
#define UNIMEM_NAME(name, ...) "aten::" #name,
  using Names = std::set<std::string>;
  static const Names lower_precision = {AT_FORALL_LOWER_PRECISION_FP(UNIMEM_NAME)};
  static const Names float32_result = {AT_FORALL_FP32_SET_OPT_DTYPE(UNIMEM_NAME)};
  static const Names widest = {AT_FORALL_PROMOTE(UNIMEM_NAME)};
#undef UNIMEM_NAME
  if (lower_precision.contains(op)) return Policy::LowerPrecision;
  if (float32_result.contains(op)) return Policy::Float32Result;
  return widest.contains(op) ? Policy::Widest : Policy::Float32;
}

// A CPU operand beside a unimem one is cast too, or the two would no longer match.
at::Tensor cast(at::ScalarType dtype, const at::Tensor& operand) {
  return at::autocast::cached_cast(dtype, operand, operand.is_cpu() ? c10::kCPU : kUnimem);
}

void apply(Policy policy, const c10::FunctionSchema& schema, torch::jit::Stack& stack) {
  const size_t base = stack.size() - schema.arguments().size();
  if (policy == Policy::Float32Result) {
    c10::IValue& dtype = stack[base + *schema.argumentIndexWithName("dtype")];
    if (dtype.isNone() && at::autocast::is_eligible(stack[base].toTensor(), kUnimem)) {
      dtype = at::kFloat;
    }
    return;
  }
  at::ScalarType dtype =
      policy == Policy::Float32 ? at::kFloat : at::autocast::get_autocast_dtype(kUnimem);
  for (size_t i = base; policy == Policy::Widest && i < stack.size(); ++i) {
    visit_tensors(stack[i], [&](const at::Tensor& operand) {
      dtype = at::autocast::prioritize(dtype, operand, operand.is_cpu() ? c10::kCPU : kUnimem);
    });
  }
  for (size_t i = base; i < stack.size(); ++i) {
    change_tensors(stack[i], [&](const at::Tensor& operand) { return cast(dtype, operand); });
  }
}

bool is_cast_on(c10::DeviceType type, const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(at::autocast::get_autocast_dispatch_key_from_device_type(type));
}

class Cast final : public c10::OperatorKernel {
 public:
  explicit Cast(const std::string& op) : on_cpu_(cpu_policy(op)), on_gpu_(gpu_policy(op)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const c10::DeviceType type = device_meant_by_autocast();
    if (!is_cast_on(type, op)) {
      // Under the Python dispatcher, `keys` still has those that have run.
      constexpr auto next =
          c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::AutocastPrivateUse1)
              .add(DispatchKey::PythonDispatcher);
      return op.redispatchBoxed((keys & next) - c10::autocast_dispatch_keyset, stack);
    }
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(
        c10::DispatchKeySet({DispatchKey::AutocastPrivateUse1, DispatchKey::AutocastCPU}));
    apply(type == c10::kCPU ? on_cpu_ : on_gpu_, op.schema(), *stack);
    op.callBoxed(stack);
  }

 private:
  const Policy on_cpu_, on_gpu_;
};

}  // namespace

void register_autocast() {
  kernels_for("_", DispatchKey::AutocastPrivateUse1)
      .fallback(torch::CppFunction::makeFallthrough());
  std::vector<c10::DeviceType> types{c10::kCPU};  // Every build of torch has every device's lists.
  for (const GpuKind* kind : gpu_kinds()) types.push_back(kind->type);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    // ops/cudnn_rnn.cpp casts for that op.
    if (!op || name.getNamespace() != "aten" || name.name == "aten::_cudnn_rnn") continue;
    if (std::any_of(types.begin(), types.end(), [&](auto type) { return is_cast_on(type, *op); })) {
      kernels_for("aten", DispatchKey::AutocastPrivateUse1)
          .impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Cast>(name.name)));
    }
  }
}

}  // namespace unimem
