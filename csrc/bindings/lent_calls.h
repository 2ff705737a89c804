// Calls of Python code that launches kernels on the engine's own tensors.
#pragma once

#include <c10/util/FunctionRef.h>

#include "bindings/bindings.h"

namespace unimem {

// Calls `visit` for each tensor and device in an argument, also in its lists, tuples and dicts.
void for_each_leaf(py::handle argument, c10::function_ref<void(py::handle)> visit);

// Whether it is a unimem tensor that can be lent, or a unimem device.
bool is_to_be_lent(py::handle leaf);

}  // namespace unimem
