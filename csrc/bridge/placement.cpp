#include "bridge/placement.h"

#include <c10/util/flat_hash_map.h>

#include "base/flags.h"
#include "bridge/arguments.h"
#include "engines/registry.h"
#include "storage/shared_bytes.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

bool starts_with_any(const std::string& name, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return name.starts_with(prefix); });
}

// An engine's aliases cannot show a kernel that two storages hold the same bytes, so it would miss
// an overlap that the CPU refuses.
bool writes_bytes_of_another_storage(const c10::FunctionSchema& schema, Arguments arguments) {
  ska::flat_hash_map<const void*, const c10::StorageImpl*> written;
  bool found = false;
  for (const bool writes : {true, false}) {
    if (!writes && written.empty()) break;
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (is_written(schema, arguments, i) != writes) continue;
      visit_tensors(arguments[i], [&](const at::Tensor& operand) {
        const c10::StorageImpl* storage = operand.storage().unsafeGetStorageImpl();
        if (writes && is_shared(operand.storage()) && has_other_owners(operand.storage())) {
          written.emplace(storage->data(), storage);
        }
        if (written.empty()) return;
        const auto twin = written.find(storage->data());
        found |= twin != written.end() && twin->second != storage;
      });
    }
  }
  return found;
}

}  // namespace

bool has_composite_kernel(const c10::OperatorHandle& op) {
  using c10::DispatchKey;
  return op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

[[gnu::noinline]] bool has_kernel(const Engine& engine, const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  // A quantized result keeps its scales for kernels that only the CPU has.
  if (op.hasKernelForDispatchKey(engine.key())) return !name.starts_with("aten::quantize_");
  // The stock device would run the composite, unless that is CPU code in disguise.
  return has_composite_kernel(op) &&
         !starts_with_any(name, {"aten::mkldnn_", "aten::_nnpack_", "aten::_grid_sampler_2d_cpu"});
}

bool touches_bytes(const c10::OperatorHandle& op, c10::DispatchKeySet keys) {
  const std::string_view name = op.schema().name();
  return (name != "aten::set_" && name != "aten::is_set_to" &&
          name != "aten::_efficientzerotensor") ||
         keys.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1;
}

bool draws_random_numbers(const c10::FunctionSchema& schema, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view name = schema.arguments()[i].name();
    const c10::IValue& value = arguments[i];
    if ((name == "dropout" || name == "dropout_p") && value.isDouble() && value.toDouble() == 0) {
      return false;
    }
    if ((name == "train" || name == "training") && value.isBool() && !value.toBool()) return false;
  }
  return std::string_view(schema.name()) != "aten::_fused_sdp_choice";
}

[[gnu::noinline]] bool must_draw_on_the_cpu(const c10::OperatorHandle& op, Arguments arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded) ||
      !draws_random_numbers(op.schema(), arguments)) {
    return false;
  }
  for (const c10::IValue& argument : arguments) {
    if (!argument.isGenerator() || !argument.toGenerator().defined()) continue;
    const c10::Device device = argument.toGenerator().device();
    if (device.type() != kUnimem) return device.is_cpu();
  }
  if (flags::random == Random::Engine || !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return false;
  }
  TORCH_WARN_ONCE(
      op.schema().name(),
      " draws from the CPU's random stream, so it runs on the CPU and waits "
      "for the GPU. To draw on the GPU, call torch.unimem.set_flags(random=\"engine\") or set "
      "TORCH_UNIMEM_RANDOM=engine. A seed then gives the GPU's numbers, not the CPU's.");
  return true;
}

bool is_passed_as_it_is(const c10::Argument& argument, const at::Tensor& operand) {
  if (!operand.is_cpu()) return !on_unimem(operand);
  // embedding_bag's offsets have the name of a nested tensor's, but belong on the device.
  return operand.dim() == 0 || (belongs_on_host(argument) && argument.name() != "offsets");
}

void refuse_kernel_of_another_engine(const c10::OperatorHandle& op) {
  using c10::DispatchKey;
  if (op.hasKernelForDispatchKey(DispatchKey::CPU) || has_composite_kernel(op) ||
      op.schema().name().starts_with("aten::")) {
    return;
  }
  for (const GpuKind* kind : gpu_kinds()) {
    const DispatchKey gpu = c10::computeDispatchKey(at::kFloat, at::kStrided, kind->type);
    TORCH_CHECK_NOT_IMPLEMENTED(
        !op.hasKernelForDispatchKey(gpu), op.schema().name(), " has only a ", gpu,
        " kernel, and this call runs on unimem's cpu engine. It needs that GPU's engine, which "
        "`torch-unimem info` explains, or a CPU kernel.");
  }
}

std::string reason_to_stay(const Engine& engine, const c10::OperatorHandle& op,
                           c10::DispatchKeySet keys, Arguments arguments) {
  constexpr std::string_view not_dense = "an operand is not dense";
  if (keys.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1) return std::string(not_dense);
  std::string reason;
  bool writes = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isStorage()) reason = "it takes a storage";
    if (!may_hold_tensors(arguments[i])) continue;
    const bool written = is_written(op.schema(), arguments, i);
    writes |= written;
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      if (!is_dense(operand) || !has_plain_bytes(operand) || operand._is_zerotensor()) {
        reason = not_dense;
      } else if (!on_unimem(operand) && written) {
        reason = "it writes a CPU tensor";
      } else if (!engine.supports(operand.scalar_type()) &&
                 (on_unimem(operand) || operand.dim() > 0)) {
        reason = c10::str("the engine lacks ", c10::getDtypeNames(operand.scalar_type()).first);
      }
    });
  }
  if (!reason.empty()) return reason;
  if (!has_kernel(engine, op)) return "the engine has no kernel";
  if (must_draw_on_the_cpu(op, arguments)) return "random numbers come from the CPU's stream";
  return writes && writes_bytes_of_another_storage(op.schema(), arguments)
             ? "its operands share moved bytes"
             : "";
}

}  // namespace unimem
