// An op's boxed arguments: the tensors in them, and which mixes of devices it accepts.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include "bridge/plan.h"

namespace unimem {

// Whether other devices also take this argument from the CPU.
bool belongs_on_host(const c10::Argument& argument);

// A returned operand stays where it is: `cpu.copy_(u)` is still the CPU tensor.
inline bool is_operand(const c10::Argument& result) {
  return result.alias_info() && result.alias_info()->isWrite();
}

// Checks a call in which some operand is not on `device`, and throws if it must not run. If a CPU
// operand would need a gradient should the op have a differentiable result, returns its name.
std::optional<std::string> check_mixed_devices(const c10::FunctionSchema& schema,
                                               Arguments arguments, c10::Device device);

// For strict_devices: throws if a generator or a storage is not on the kind of `device`.
void refuse_other_generators_and_storages(const c10::FunctionSchema& schema, Arguments arguments,
                                          c10::Device device);

bool is_differentiable(const at::Tensor& tensor);

[[noreturn]] void refuse_cpu_gradient(const c10::FunctionSchema& schema,
                                      const std::string& operand);

inline bool may_hold_tensors(const c10::IValue& value) {
  return value.isTensor() || value.isList();
}

// Calls `visit` on each defined tensor in `value`, which may be a list of them.
template <typename Visit>
void visit_tensors(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    if (value.toTensor().defined()) visit(value.toTensor());
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      if (!element.isTensor() && !element.isNone() && !element.isList()) return;
      visit_tensors(element, visit);
    }
  }
}

// Replaces each defined tensor in `value` by what `change` makes of it. A list is rebuilt, since
// the op's caller may still hold the old one.
template <typename Change>
void change_tensors(c10::IValue& value, const Change& change) {
  if (value.isTensor()) {
    at::Tensor& tensor = value.toTensor();
    if (tensor.defined()) tensor = change(std::move(tensor));
    return;
  }
  if (!value.isList() || value.toListRef().empty()) return;
  const c10::IValue& first = value.toListRef().front();
  if (!first.isTensor() && !first.isNone() && !first.isList()) return;
  c10::List<c10::IValue> list = std::move(value).toList();
  if (list.use_count() > 1) list = list.copy();
  for (size_t i = 0; i < list.size(); ++i) {
    c10::IValue element = list.extract(i);
    change_tensors(element, change);
    list.set(i, std::move(element));
  }
  value = std::move(list);
}

// For a sparse or quantized tensor that the call writes, before any lending.
// See Note [Only bytes are shared].
void prepare_change_of_structure(const c10::OperatorHandle& op, Arguments arguments,
                                 const at::Tensor& written);

}  // namespace unimem
