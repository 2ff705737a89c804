#pragma once

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

namespace py = pybind11;

namespace unimem {

// A callback is a bare handle, and so leaked, since C++ may call it during shutdown.
template <py::handle& Callback, typename... Arguments>
void call_python(Arguments... arguments) {
  const py::gil_scoped_acquire gil;
  Callback(arguments...);
}

// Turns torch's C++ errors into their Python types, without a C++ stack trace.
template <typename Function>
auto checked(Function&& function) {
  return torch::wrap_pybind_function(std::forward<Function>(function));
}

void bind_audit(py::module_& module);
void bind_memory(py::module_& module);
void bind_sharing(py::module_& module);
void bind_engines(py::module_& module);
void bind_native_moves(py::module_& module);
void bind_exports(py::module_& module);

void watch_exports();

}  // namespace unimem
