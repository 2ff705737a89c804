// Calls of Python code that launches kernels on the engine's own tensors.
#pragma once

#include <c10/util/FunctionRef.h>

#include "bindings/bindings.h"

namespace unimem {

// A leaf is a tensor, a device or a generator in a value, also in its lists, tuples and dicts.
// This returns the same `value` if nothing in it changes.
using Change = c10::function_ref<py::object(py::handle)>;
py::object with_leaves(py::handle value, Change change, int depth = 0);
void for_each_leaf(py::handle argument, c10::function_ref<void(py::handle)> visit);

// Whether it is a unimem tensor that can be lent, or a unimem device or generator.
bool is_to_be_lent(py::handle leaf);

}  // namespace unimem
