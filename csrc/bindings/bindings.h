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

// Puts `ours` in the place of one of torch's C functions. See Note [Exports are seen in C].
template <typename Function>
void wrap(PyMethodDef& method, int flags, Function& stock, Function ours) {
  TORCH_CHECK(method.ml_flags == flags, "This torch's ", method.ml_name,
              " is not one that torch_unimem knows. Install a torch that it supports.");
  stock = reinterpret_cast<Function>(reinterpret_cast<void*>(method.ml_meth));
  method.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(ours));
}

inline PyMethodDef& function_in(const py::object& module, const char* name) {
  const py::object found = module.attr(name);
  TORCH_CHECK(PyCFunction_Check(found.ptr()), "torch's ", name,
              " has been replaced. Import torch_unimem before the library that does so.");
  return *reinterpret_cast<PyCFunctionObject*>(found.ptr())->m_ml;
}

void bind_audit(py::module_& module);
void bind_memory(py::module_& module);
void bind_sharing(py::module_& module);
void bind_engines(py::module_& module);
void bind_native_moves(py::module_& module);
void bind_exports(py::module_& module);
void bind_lent_calls(py::module_& module);
void bind_extensions(py::module_& module);
void bind_triton(py::module_& module);
void bind_gpu_addresses(py::module_& module);

void watch_exports();

}  // namespace unimem
