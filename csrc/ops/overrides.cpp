#include "ops/overrides.h"

#include <c10/util/flat_hash_map.h>

#include "base/locks.h"
#include "base/torch_internals.h"

namespace unimem {
namespace {

// Neither changes after the import.
auto& our_kernels = *new ska::flat_hash_set<const void*>();
auto& overloads = *new ska::flat_hash_map<std::string_view, std::vector<c10::OperatorHandle>>();

// Guarded by Lock::Engine.
auto& our_late_kernels = *new ska::flat_hash_set<const void*>();

std::vector<c10::OperatorHandle> all_ops() {
  std::vector<c10::OperatorHandle> ops;
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    if (const auto op = c10::Dispatcher::singleton().findSchema(name)) ops.push_back(*op);
  }
  return ops;
}

}  // namespace

void note_our_kernels() {
  for (const c10::OperatorHandle& op : all_ops()) {
    if (const void* kernel = internals::device_kernel_of(op)) our_kernels.insert(kernel);
    if (op.schema().name().starts_with("aten::")) overloads[op.schema().name()].push_back(op);
  }
}

bool has_kernel_from_the_import(const c10::OperatorHandle& op) {
  return our_kernels.count(internals::device_kernel_of(op)) > 0;
}

std::function<void()> note_our_late_kernel(const c10::OperatorHandle& op) {
  const void* kernel = internals::device_kernel_of(op);
  const std::lock_guard lock(mutex_for(Lock::Engine));
  our_late_kernels.insert(kernel);
  return [kernel] {
    const std::lock_guard held(mutex_for(Lock::Engine));
    our_late_kernels.erase(kernel);
  };
}

std::set<std::string> overridden_ops() {
  std::set<std::string> names;
  for (const c10::OperatorHandle& op : all_ops()) {
    if (is_overridden(op)) names.insert(c10::toString(op.operator_name()));
  }
  return names;
}

bool is_overridden(const c10::OperatorHandle& op) {
  const void* kernel = internals::device_kernel_of(op);
  if (!kernel || our_kernels.count(kernel) > 0) return false;
  const std::lock_guard lock(mutex_for(Lock::Engine));
  return our_late_kernels.count(kernel) == 0;
}

bool is_any_overridden(c10::ArrayRef<std::string_view> names) {
  return std::ranges::any_of(names, [](std::string_view name) {
    const auto found = overloads.find(name);
    return found != overloads.end() && std::ranges::any_of(found->second, is_overridden);
  });
}

bool try_override(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!is_overridden(op)) return false;
  op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse1, *stack);
  return true;
}

}  // namespace unimem
