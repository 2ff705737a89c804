#include "bridge/arguments.h"

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/QuantizerBase.h>
#include <c10/core/GradMode.h>

#include <array>

#include "base/audit.h"
#include "base/flags.h"
#include "pool/allocators.h"
#include "residency/link.h"
#include "storage/shared_memory.h"
#include "tensor/alias.h"
#include "tensor/parts.h"

namespace unimem {

bool belongs_on_host(const c10::Argument& argument) {
  constexpr std::array<std::string_view, 10> names = {
      "batch_sizes",        "input_lengths",
      "target_lengths",     "nested_size",
      "nested_strides",     "offsets",
      "state_steps",        "scalars",
      "nested_tensor_size", "cpu_nested_shape_example"};
  const bool index_list = argument.name() == "indices" && argument.type()->cast<c10::ListType>();
  return index_list || std::find(names.begin(), names.end(), argument.name()) != names.end();
}

bool is_differentiable(const at::Tensor& tensor) {
  return tensor.is_floating_point() || tensor.is_complex();
}

std::optional<std::string> check_mixed_devices(const c10::FunctionSchema& schema,
                                               Arguments arguments, c10::Device device) {
  std::optional<std::string> cpu_needs_gradient, cpu_written;
  bool device_needs_gradient = false, writes_differentiable = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = schema.arguments()[i];
    const bool written = argument.alias_info() && argument.alias_info()->isWrite();
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      const bool scalar = operand.is_cpu() && !operand.is_nested() && operand.dim() == 0;
      const bool always_welcome = operand.device() == device || (scalar && !written) ||
                                  (operand.is_cpu() && belongs_on_host(argument)) ||
                                  argument.name() == "dropout_state";  // torch's own, on the GPU.
      // Inside a kernel of the cpu engine, it may be an alias of ours.
      const bool is_strict = flags::strict_devices && !ResultScope::is_active();
      TORCH_CHECK(always_welcome || (!is_strict && (operand.is_cpu() || on_unimem(operand))),
                  "Expected all tensors to be on the same device, but found at least two devices, ",
                  device, " and ", operand.device(), "! (when checking argument '", argument.name(),
                  "' of ", schema.name(), "). Move it with .to(\"", device, "\").");
      writes_differentiable |= written && is_differentiable(operand);
      if (operand.device() == device) {
        device_needs_gradient |= operand.requires_grad();
      } else if (written && is_differentiable(operand)) {
        cpu_written = argument.name();
      } else if (operand.requires_grad() && !scalar) {
        // Autograd itself moves the gradient of a 0-dim tensor, and of no other.
        cpu_needs_gradient = argument.name();
      }
    });
  }
  if (!c10::GradMode::is_enabled()) return std::nullopt;
  if (cpu_written && device_needs_gradient) refuse_cpu_gradient(schema, *cpu_written);
  if (cpu_needs_gradient && writes_differentiable) refuse_cpu_gradient(schema, *cpu_needs_gradient);
  return cpu_needs_gradient;
}

void refuse_other_generators_and_storages(const c10::FunctionSchema& schema, Arguments arguments,
                                          c10::Device device) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& value = arguments[i];
    const bool generator = value.isGenerator() && value.toGenerator().defined();
    if (!generator && !value.isStorage()) continue;
    const c10::Device found = generator ? value.toGenerator().device() : value.toStorage().device();
    TORCH_CHECK(found.type() == device.type(), "Expected a '", device.type(), "' device type for ",
                generator ? "generator" : "storage", " but found '", found.type(), "' (argument '",
                schema.arguments()[i].name(), "' of ", schema.name(), "). Make it on ", device,
                ".");
  }
}

void refuse_cpu_gradient(const c10::FunctionSchema& schema, const std::string& operand) {
  TORCH_CHECK(false, schema.name(), ": argument '", operand,
              "' is on another device than the other operands and needs a gradient, which autograd "
              "cannot send across devices. Move it first with .to(\"unimem\"), which copies "
              "nothing.");
}

namespace {

// Note [Only bytes are shared]
// A sparse tensor's shape and count, and a quantized one's scale, belong to one side of a sharing
// move. An op that changed them along with the bytes would leave the other side with indices out of
// range, or values that it misreads. So before such an op the written tensor gets bytes of its own.
bool may_change_structure(const c10::OperatorHandle& op, Arguments arguments,
                          const at::Tensor& written) {
  if (is_dense(written) || written.is_nested()) return false;
  const std::string& name = op.schema().name();
  if (written.is_quantized()) {
    if (name.starts_with("quantized::")) return true;
    if (name != "aten::copy_" || !arguments[1].toTensor().is_quantized()) return false;
    return !written.quantizer()->equalTo(arguments[1].toTensor().quantizer());
  }
  if (name == "aten::_coalesced_" || name == "aten::fill_" || name == "aten::normal_") return false;
  if (written.is_sparse() && !impl_as<at::SparseTensorImpl>(written).coalesced()) return true;
  bool alone = true;
  for (const c10::IValue& argument : arguments) {
    visit_tensors(argument, [&](const at::Tensor& operand) {
      alone &= operand.is_same(written) || (is_dense(operand) && operand.dim() == 0);
    });
  }
  return !(alone && op.hasTag(at::Tag::pointwise));
}

// The old storages stay as they are, since pointers to their bytes may have been exported. Shared
// memory stays shared, as on the CPU.
void stop_sharing(const at::Tensor& tensor) {
  const auto must_part = [](const c10::Storage& bytes) {
    return has_sharers(bytes) && !in_shared_memory(bytes);
  };
  bool any = false;
  for_each_part(tensor, [&](const at::Tensor& part) { any = any || must_part(part.storage()); });
  if (!any) return;
  become(tensor, alias_on(tensor, tensor.device(), [&](const c10::Storage& bytes) {
           if (!must_part(bytes)) return bytes;
           audit::note_copy("change to the structure of a shared tensor", bytes.nbytes());
           return eager_copy(bytes, tensor.device());
         }));
}

}  // namespace

void prepare_change_of_structure(const c10::OperatorHandle& op, Arguments arguments,
                                 const at::Tensor& written) {
  if (may_change_structure(op, arguments, written)) stop_sharing(written);
}

}  // namespace unimem
