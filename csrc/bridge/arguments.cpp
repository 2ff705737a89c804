#include "bridge/arguments.h"

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/QuantizerBase.h>
#include <c10/core/GradMode.h>

#include <array>

#include "base/audit.h"
#include "base/flags.h"
#include "engines/queue.h"
#include "move/shared_writes.h"
#include "storage/copy_on_write.h"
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

// Batch norm updates its running statistics, and flattening an RNN gives its weights new bytes.
// Their schemas do not say so.
Written when_written(const c10::FunctionSchema& schema, size_t position) {
  const c10::Argument& argument = schema.arguments()[position];
  const auto always_if = [](bool is_so) { return is_so ? Written::Always : Written::Never; };
  if (const c10::AliasInfo* alias = argument.alias_info()) return always_if(alias->isWrite());
  const std::string_view name = argument.name(), op = schema.name();
  if (name == "weight_arr") return always_if(op == "aten::_cudnn_rnn_flatten_weight");
  if (!name.starts_with("running_")) return Written::Never;
  if (op == "aten::native_batch_norm" || op == "aten::cudnn_batch_norm" ||
      op == "aten::miopen_batch_norm") {
    return Written::InTraining;
  }
  return always_if(op == "aten::batch_norm_update_stats" ||
                   op.starts_with("aten::batch_norm_gather_stats"));
}

bool is_written(const c10::FunctionSchema& schema, Arguments arguments, size_t position) {
  const Written when = when_written(schema, position);
  return when == Written::InTraining ? arguments[*schema.argumentIndexWithName("training")].toBool()
                                     : when == Written::Always;
}

bool only_swaps_bytes(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::inplace_view) ||
         std::string_view(op.schema().name()) == "aten::_cudnn_rnn_flatten_weight";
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
      TORCH_CHECK(
          always_welcome || (!flags::strict_devices && (operand.is_cpu() || on_unimem(operand))),
          "Expected all tensors to be on the same device, but found at least two devices, ", device,
          " and ", operand.device(), "! (when checking argument '", argument.name(), "' of ",
          schema.name(), "). Move it with .to(\"", device, "\").");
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
// A sparse tensor's shape and count, and a quantized one's scale, belong to one side of a move. An
// op that changed them along with the bytes would leave the other side with indices out of range,
// or values that it misreads. So before such an op the written tensor gets bytes of its own.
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
    return is_shared(bytes) && has_other_owners(bytes) && !in_shared_memory(bytes);
  };
  bool any = false;
  for_each_part(tensor, [&](const at::Tensor& part) { any = any || must_part(part.storage()); });
  if (!any) return;
  become(tensor, alias_on(tensor, tensor.device(), [&](const c10::Storage& bytes) {
           if (!must_part(bytes)) return bytes;
           audit::note_copy("change to the structure of a moved tensor", bytes.nbytes());
           return eager_copy(bytes, tensor.device());
         }));
}

void prepare_write(const std::string& op, const at::Tensor& tensor) {
  for_each_part(tensor, [&](const at::Tensor& part) {
    const c10::Storage& storage = part.storage();
    // Done on the owner, the last holder of copy-on-write bytes takes them over. An alias would
    // copy.
    if (!take_over(storage)) {
      queue::fence();  // The other holder may be the queue.
      materialize(storage);
    }
  });
  warn_of_device_write(op, tensor);
}

}  // namespace

void prepare_writes(const c10::OperatorHandle& op, Arguments arguments) {
  const c10::FunctionSchema& schema = op.schema();
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!may_hold_tensors(arguments[i]) || !is_written(schema, arguments, i)) continue;
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      if (!on_unimem(operand)) return;
      if (may_change_structure(op, arguments, operand)) stop_sharing(operand);
      if (!only_swaps_bytes(op)) {
        prepare_write(schema.name(), operand);
      } else if (operand.has_storage()) {
        excuse_version(operand.storage(), operand.unsafeGetTensorImpl()->version_counter());
      }
    });
  }
}

}  // namespace unimem
