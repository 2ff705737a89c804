// What a redirected program exchanges with other GPU libraries on the `cuda` engine. On any other,
// these change nothing. See Note [A given address lasts].
#pragma once

#include "bindings/bindings.h"

namespace unimem {

// For a unimem storage. Empty if the calling Python code only tells tensors apart.
std::optional<uintptr_t> gpus_address_if_wanted(const c10::Storage& storage);

// The GPU's own tensor over a unimem one, or null for any other `object`.
py::object as_the_gpus(PyObject* object);

// The other way, for a new reference, which it takes. Null stays so, and means an error.
PyObject* adopted(PyObject* made);

// Calls a C function with another first argument, which may have been passed by its `name`.
PyObject* call_with_first(PyCFunctionWithKeywords function, PyObject* self, PyObject* args,
                          PyObject* kwargs, const char* name, const py::object& first);

}  // namespace unimem
