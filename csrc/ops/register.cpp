#include "ops/register.h"

#include "bridge/bridge.h"
#include "bridge/placement.h"
#include "engines/registry.h"
#include "move/move.h"
#include "move/wrappers.h"
#include "ops/disguise.h"
#include "ops/gpu_routes.h"
#include "ops/native_writes.h"
#include "ops/other_libraries.h"
#include "ops/overrides.h"
#include "random/generator.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

using c10::DispatchKey;

constexpr std::pair<DispatchKey, DispatchKey> kLayouts[] = {
    {DispatchKey::CPU, DispatchKey::PrivateUse1},
    {DispatchKey::SparseCPU, DispatchKey::SparsePrivateUse1},
    {DispatchKey::SparseCsrCPU, DispatchKey::SparseCsrPrivateUse1},
    {DispatchKey::QuantizedCPU, DispatchKey::QuantizedPrivateUse1},
    {DispatchKey::NestedTensorCPU, DispatchKey::NestedTensorPrivateUse1},
};

template <auto Kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<Kernel>();
}

// torch's composites reach the two ops that it has for an out-of-tree device's convolutions.
bool user_convolves() {
  return is_any_overridden({"aten::convolution_overrideable"});
}

bool user_convolves_backward() {
  return is_any_overridden({"aten::convolution_backward_overrideable"});
}

template <bool (*IsTaken)()>
void bridge_unless(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  if (!IsTaken()) return bridge(op, keys, stack);
  op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
}

// Before 2.5, torch took one value in each int32. gpt-fast still passes them so.
void pack_int4(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  c10::IValue& weights = torch::jit::peek(*stack, 0, 2);
  if (const at::Tensor values = weights.toTensor();
      values.scalar_type() == at::kInt && values.dim() == 2) {
    const at::Tensor pairs = values.to(at::kByte).unflatten(1, {-1, 2});
    weights = pairs.select(2, 1).add(pairs.select(2, 0), /*alpha=*/16).contiguous();
  }
  bridge(op, keys, stack);
}

void register_special_bridges() {
  for (const auto& [host, device] : kLayouts) {
    kernels_for("aten", device).impl("copy_", boxed<&bridge_copy>());
  }
  // This composite swaps the indices with dense ops. See Note [Only bytes are shared].
  kernels_for("aten", DispatchKey::SparsePrivateUse1).impl("transpose_", boxed<&bridge>());
  auto& nested = kernels_for("aten", DispatchKey::NestedTensorPrivateUse1);
  nested.impl("_to_copy", boxed<&bridge_copy>());
  for (const char* name :
       {"_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets"}) {
    nested.impl(name, boxed<&bridge_to_host>());
  }
  // Composites that run below autograd and choose their kernel by the device, or call a CPU kernel
  // without going through the dispatcher.
  for (const char* name :
       {"abs", "complex", "conj_physical_", "ldexp.Tensor", "ldexp.out", "ldexp_", "mode.values",
        "mkldnn_convolution", "_nnpack_spatial_convolution", "_grid_sampler_2d_cpu_fallback",
        "_grid_sampler_2d_cpu_fallback_backward"}) {
    kernels_for("aten", DispatchKey::PrivateUse1).impl(name, boxed<&bridge>());
  }
  auto& dense = kernels_for("aten", DispatchKey::PrivateUse1);
  for (const char* name : {"convolution", "_convolution"}) {
    dense.impl(name, boxed<&bridge_unless<&user_convolves>>());
  }
  dense.impl("_convert_weight_to_int4pack", boxed<&pack_int4>());
  dense.impl("convolution_backward", boxed<&bridge_unless<&user_convolves_backward>>());
}

// A composite kernel outranks a backend's fallback. Where the CPU or a GPU has a kernel of its own
// as well, only a registration by name reaches it. ops/other_libraries.h does the same for dense
// tensors in other namespaces.
void register_bridge_over_composites() {
  const std::vector<c10::DeviceType> gpus = built_gpus();
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || !has_composite_kernel(*op)) continue;
    const auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    const bool on_a_gpu = std::any_of(gpus.begin(), gpus.end(), [&](c10::DeviceType gpu) {
      return has(c10::computeDispatchKey(at::kFloat, at::kStrided, gpu));
    });
    for (const auto& [host, device] : kLayouts) {
      if (has(device) || (host == DispatchKey::CPU && name.getNamespace() != "aten")) continue;
      const bool only_on_a_gpu =
          on_a_gpu && host == DispatchKey::CPU && !has(host) && !is_view(*op);
      if (only_on_a_gpu && has(DispatchKey::CompositeImplicitAutograd)) {
        register_gpu_kernel_or_composite(name);
      } else if (only_on_a_gpu || has(host)) {
        kernels_for(std::string(*name.getNamespace()), device)
            .impl(c10::toString(name).c_str(), boxed<&bridge>());
      }
    }
  }
}

}  // namespace

void register_ops() {
  register_moves();
  register_factories_and_views();
  register_wrapper_moves();
  register_lazy_clone();
  register_native_writes();
  register_cpu_routes();
  register_disguises();
  register_gpu_routes();
  register_drawing();
  register_collectives();
  kernels_for("aten", DispatchKey::PrivateUse1)
      .impl("_local_scalar_dense", boxed<&bridge_read_scalar>());
  register_special_bridges();
  register_bridge_over_composites();
  register_pinning();  // Afterwards, since the device keeps the composite.
  for (const auto& [host, device] : kLayouts) kernels_for("_", device).fallback(boxed<&bridge>());
  note_our_kernels();
  route_ops();
}

}  // namespace unimem
