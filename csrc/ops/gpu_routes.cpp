#include "ops/gpu_routes.h"

#include <ATen/Context.h>

#include <set>

#include "base/flags.h"
#include "base/library.h"
#include "bridge/arguments.h"
#include "bridge/bridge.h"
#include "bridge/placement.h"
#include "engines/engine.h"
#include "engines/registry.h"
#include "move/retag.h"
#include "ops/disguise.h"
#include "ops/overrides.h"
#include "ops/traced_attention.h"
#include "ordering/queue.h"

namespace unimem {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

auto& routed = *new std::set<std::string>();

// The engine, if all of the call's tensors are plain ones that it can be given.
Engine* engine_for(const c10::OperatorHandle& op, Arguments arguments) {
  Engine* engine = queue::active_engine();
  if (!engine || !engine->has_own_routes() || is_being_traced()) return nullptr;
  bool plain = true;
  for (size_t i = 0; i < arguments.size(); ++i) {
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      plain &= is_dense(operand) && has_plain_bytes(operand) && !operand._is_zerotensor() &&
               (on_unimem(operand) ? engine->supports(operand.scalar_type())
                                   : belongs_on_host(op.schema().arguments()[i]));
    });
  }
  return plain ? engine : nullptr;
}

// A disguise has its price, so it is worn only where the route would differ.
bool has_own_route(const Engine& engine, const c10::OperatorHandle& op, Arguments arguments) {
  const std::string_view name = op.schema().name();
  // A fused kernel's dropout draws on the GPU.
  if (flags::random == Random::Cpu && op.hasTag(at::Tag::nondeterministic_seeded) &&
      draws_random_numbers(op.schema(), arguments)) {
    return false;
  }
  if (name.ends_with("_cell") || name == "aten::rms_norm") return engine.device().is_mps();
  if (name.ends_with("softmax")) return arguments[0].toTensor().scalar_type() == at::kHalf;
  if (name == "aten::group_norm") return !arguments[0].toTensor().is_contiguous();
  if (name == "aten::scaled_dot_product_attention") return true;
  return !engine.device().is_cuda() || at::globalContext().userEnabledCuDNN();
}

void run_composite_for_gpu(const c10::OperatorHandle& op, Stack* stack) {
  if (try_override(op, stack) || try_gpu_route(op, stack) || try_traced_flash_attention(op, stack))
    return;
  op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
}

template <bool kAboveAutograd>
void gpu_kernel_or_composite(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                             Stack* stack) {
  if (kAboveAutograd && try_override(op, stack)) return;
  const Engine* engine = engine_for(op, torch::jit::last(*stack, op.schema().arguments().size()));
  if (!engine || !op.hasKernelForDispatchKey(engine->key())) {
    op.callBoxedForDispatchKey(DispatchKey::CompositeImplicitAutograd, *stack);
  } else if (kAboveAutograd) {
    op.callBoxedForDispatchKey(DispatchKey::Autograd, *stack);
  } else {
    bridge(op, keys, stack);
  }
}

}  // namespace

bool try_gpu_route(const c10::OperatorHandle& op, Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  Engine* engine = engine_for(op, arguments);
  if (!engine || !has_own_route(*engine, op, arguments)) return false;
  run_in_disguise(engine->device(), op, stack);
  return true;
}

void register_gpu_kernel_or_composite(const c10::OperatorName& name) {
  using torch::CppFunction;
  const std::string name_space(*name.getNamespace()), op = c10::toString(name);
  routed.insert(op);
  kernels_for(name_space, DispatchKey::AutogradPrivateUse1)
      .impl(op.c_str(), CppFunction::makeFromBoxedFunction<&gpu_kernel_or_composite<true>>());
  kernels_for(name_space, DispatchKey::PrivateUse1)
      .impl(op.c_str(), CppFunction::makeFromBoxedFunction<&gpu_kernel_or_composite<false>>());
}

bool has_gpu_route(const std::string& op) {
  return routed.contains(op);
}

void register_gpu_routes() {
  const std::vector<c10::DeviceType> gpus = built_gpus();
  if (gpus.empty()) return;
  std::vector<const char*> names{"scaled_dot_product_attention",
                                 "_batch_norm_impl_index",
                                 "group_norm",
                                 "softmax.int",
                                 "log_softmax.int",
                                 "grid_sampler",
                                 "ctc_loss.IntList",
                                 "ctc_loss.Tensor"};
  // Its kernel needs a weight and has no backward, which the composite knows only of "mps".
  if (std::count(gpus.begin(), gpus.end(), c10::kMPS) > 0) names.push_back("rms_norm");
  // Inference mode skips the autograd key, so each route is registered under both.
  for (auto key : {DispatchKey::AutogradPrivateUse1, DispatchKey::PrivateUse1}) {
    for (const char* name : names) {
      routed.insert(std::string("aten::") + name);
      kernels_for("aten", key)
          .impl(name, torch::CppFunction::makeFromBoxedFunction<&run_composite_for_gpu>());
    }
  }
}

}  // namespace unimem
