// The tensors inside an op's boxed arguments and results.
#pragma once

#include <ATen/core/ivalue.h>

namespace unimem {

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

}  // namespace unimem
