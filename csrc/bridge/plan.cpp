#include "bridge/plan.h"

#include <c10/util/flat_hash_map.h>

namespace unimem {
namespace {

using Role = Loan::Role;

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return name.starts_with("aten::") && std::ranges::count(names, name.substr(6)) > 0;
}

// Only ops that are known to write every element are named: a wrong guess would lose values.
bool fills(const c10::OperatorHandle& op, const c10::Argument& argument) {
  const std::string& name = op.schema().name();
  if (!argument.is_out()) {
    return is_one_of(name, {"zero_", "fill_", "copy_", "uniform_", "normal_", "random_",
                            "bernoulli_", "exponential_", "_foreach_zero_", "_foreach_copy_"});
  }
  return (op.hasTag(at::Tag::pointwise) && name.starts_with("aten::")) ||
         is_one_of(name, {"mm", "bmm", "addmm", "cat", "index_select", "gather", "sum", "mean"});
}

// Batch norm updates its running statistics, and flattening an RNN gives its weights new bytes.
// Their schemas do not say so.
Role role_of(const c10::OperatorHandle& op, const c10::Argument& argument) {
  const std::string& name = op.schema().name();
  if (const c10::AliasInfo* alias = argument.alias_info()) {
    if (!alias->isWrite()) return Role::Reads;
    if (op.hasTag(at::Tag::inplace_view)) return Role::Reshapes;
    return fills(op, argument) ? Role::Fills : Role::Writes;
  }
  if (argument.name() == "weight_arr" && name == "aten::_cudnn_rnn_flatten_weight") {
    return Role::Reshapes;
  }
  const bool updates =
      argument.name().starts_with("running_") &&
      is_one_of(name, {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm",
                       "batch_norm_update_stats", "batch_norm_gather_stats",
                       "batch_norm_gather_stats_with_counts"});
  return updates ? Role::Writes : Role::Reads;
}

}  // namespace

Plan::Plan(const c10::OperatorHandle& op) {
  const c10::FunctionSchema& schema = op.schema();
  const bool is_torchs = schema.name().starts_with("aten::");
  kernel = is_torchs ? Loan::Kernel::Torchs : Loan::Kernel::Other;
  touches_bytes = !is_one_of(schema.name(), {"set_", "is_set_to", "_efficientzerotensor"});
  if (is_one_of(schema.name(), {"index_select", "index", "gather", "embedding"})) table = 0;
  if (is_one_of(schema.name(), {"_grouped_mm", "_scaled_grouped_mm"})) table = 1;
  has_lists = std::ranges::any_of(
      std::array{"aten::_foreach_", "aten::_amp_foreach_", "aten::_fused_ada", "aten::_fused_sgd"},
      [&](const char* start) { return schema.name().starts_with(start); });
  convolves = is_one_of(schema.name(), {"convolution", "_convolution", "convolution_backward"});
  if (is_torchs && schema.name().find("convolution") != std::string::npos)
    filters = schema.argumentIndexWithName("weight");
  may_draw = !is_torchs || op.hasTag(at::Tag::nondeterministic_seeded);
  if (is_torchs && !op.hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
    stand_in = c10::Dispatcher::singleton().findSchema(
        {"unimem" + schema.name().substr(schema.name().find(':')), schema.overload_name()});
  }
  const std::optional<int> training = schema.argumentIndexWithName("training");
  training_ = training.value_or(0);
  for (const c10::Argument& argument : schema.arguments()) {
    if (is_torchs && argument.name() == "generator") generator = parameters_.size();
    const Role role = role_of(op, argument);
    parameters_.push_back({role, role == Role::Writes && !argument.alias_info() && training});
  }
}

bool Plan::may_change_bytes(const c10::OperatorHandle& op) {
  return std::ranges::any_of(op.schema().arguments(), [&](const c10::Argument& argument) {
    return role_of(op, argument) > Role::Reshapes;
  });
}

const Plan& Plan::of(const c10::OperatorHandle& op, std::optional<Plan>& place) {
  thread_local ska::flat_hash_map<const void*, std::unique_ptr<const Plan>> plans;
  const c10::FunctionSchema& schema = op.schema();
  if (const auto known = plans.find(&schema); known != plans.end()) [[likely]]
    return *known->second;
  if (!schema.name().starts_with("aten::")) return place.emplace(op);
  return *plans.emplace(&schema, std::make_unique<const Plan>(op)).first->second;
}

}  // namespace unimem
