#include "bridge/offload_policy.h"

#include <c10/util/flat_hash_map.h>

#include "bridge/values.h"
#include "storage/deferred_copy.h"
#include "tensor/extents.h"
#include "tensor/layouts.h"

namespace unimem {
namespace {

bool starts_with_any(const std::string& name, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return name.starts_with(prefix); });
}

bool has_kernel(const Engine& engine, const c10::OperatorHandle& op) {
  // These composites choose a kernel by the device.
  if (starts_with_any(op.schema().name(),
                      {"aten::copy_", "aten::convolution", "aten::_convolution"})) {
    return true;
  }
  return op.hasKernelForDispatchKey(
      c10::computeDispatchKey(at::kFloat, at::kStrided, engine.device()));
}

// Forward hands backward a buffer whose layout differs between devices, so the two must not part.
// A quantized result keeps its scales for kernels that only the CPU has.
bool keeps_device_specific_state(const c10::OperatorHandle& op) {
  return starts_with_any(
      op.schema().name(),
      {"aten::quantize_", "aten::log_sigmoid", "aten::_embedding_bag", "aten::_ctc_loss",
       "aten::multilabel_margin_loss", "aten::_weight_norm_interface"});
}

// An engine's aliases cannot show a kernel that two storages hold the same bytes, so it would miss
// an overlap that the CPU refuses.
bool writes_bytes_of_another_storage(const c10::FunctionSchema& schema, Arguments arguments) {
  ska::flat_hash_map<const void*, const c10::StorageImpl*> written;
  bool found = false;
  for (const bool writes : {true, false}) {
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (is_written(schema, arguments, i) != writes) continue;
      visit_tensors(arguments[i], [&](const at::Tensor& operand) {
        const c10::StorageImpl* storage = operand.storage().unsafeGetStorageImpl();
        if (writes && storage->data()) written.emplace(storage->data(), storage);
        const auto twin = written.find(storage->data());
        found |= twin != written.end() && twin->second != storage;
      });
    }
  }
  return found;
}

}  // namespace

bool is_computation(const c10::OperatorHandle& op, Arguments arguments) {
  const auto& returns = op.schema().returns();
  const bool scalar = returns.size() == 1 && returns[0].type()->kind() == c10::NumberType::Kind;
  const auto is_placement = [](const c10::IValue& v) { return v.isDevice() || v.isStorage(); };
  return !scalar && !op.hasTag(at::Tag::inplace_view) && op.schema().name() != "aten::is_set_to" &&
         std::none_of(arguments.begin(), arguments.end(), is_placement);
}

std::string reason_to_stay(const Engine& engine, const c10::OperatorHandle& op,
                           Arguments arguments) {
  std::string reason;
  size_t largest = 0;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isGenerator()) reason = "random numbers come from the CPU's stream";
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      if (operand.unsafeGetTensorImpl()->is_wrapped_number()) return;
      if (!is_dense(operand) || !has_plain_bytes(operand) || operand._is_zerotensor()) {
        reason = "an operand is not dense";
        return;
      }
      largest = std::max(largest, payload_bytes(operand));
      if (!engine.supports(operand.scalar_type())) {
        reason = c10::str("the engine lacks ", c10::getDtypeNames(operand.scalar_type()).first);
      } else if (is_lazy(operand.storage())) {
        reason = "an operand is copy-on-write";
      } else if (!on_unimem(operand) && is_written(op.schema(), arguments, i)) {
        reason = "it writes a CPU tensor";
      } else if (!on_unimem(operand) &&
                 (!operand.is_cpu() || belongs_on_host(op.schema().arguments()[i]))) {
        reason = "an operand has to stay on its own device";
      }
    });
  }
  if (!reason.empty()) return reason;
  if (op.hasTag(at::Tag::nondeterministic_seeded))
    return "random numbers come from the CPU's stream";
  if (!has_kernel(engine, op)) return "the engine has no kernel";
  if (keeps_device_specific_state(op)) return "its saved state differs between devices";
  if (largest == 0 || largest < smallest_offload) return "too small to repay a launch";
  return writes_bytes_of_another_storage(op.schema(), arguments) ? "its operands share moved bytes"
                                                                 : "";
}

}  // namespace unimem
