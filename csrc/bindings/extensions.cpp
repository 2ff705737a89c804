// Functions of other libraries' compiled extensions, which take tensors past the dispatcher.
//
// Note [An extension's functions are wrapped in place]
// A program may have imported such a function by name before us, and must see the same object if it
// never uses the device. So only the C function in its method table is replaced. pybind11 gives
// each function a `self` of its own, by which ours finds the one that it stands for.
#include <c10/util/flat_hash_map.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/python_variable.h>

#include "base/flags.h"
#include "bindings/gpu_addresses.h"
#include "bindings/lent_calls.h"
#include "native/writes.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

struct Stock {
  PyMethodDef method;
  py::object function = {};  // Over `method`. It also keeps `self` alive.
};

// Guarded by the GIL.
auto& stock_by_self = *new ska::flat_hash_map<PyObject*, Stock*>();
py::handle call_with_a_loan;

bool needs_a_loan(std::span<PyObject* const> arguments) {
  const bool has_natives = native::is_any_watched();
  if (!flags::in_use && !has_natives) return false;
  bool found = false;
  for (PyObject* argument : arguments) {
    if (!argument) continue;
    for_each_leaf(argument, [&](py::handle leaf) {
      found |= is_to_be_lent(leaf);
      if (!has_natives || !THPVariable_Check(leaf.ptr())) return;
      if (const c10::Storage& storage = storage_of(THPVariable_Unpack(leaf.ptr())))
        native::prepare_unseen_write(*storage.unsafeGetStorageImpl());
    });
  }
  return found;
}

// What it has kept or made on the engine's GPU is the device's, to a program that means that GPU.
PyObject* with_results_adopted(PyObject* made) {
  if (!made || flags::stands_for != c10::kCUDA) return made;
  HANDLE_TH_ERRORS
  const auto adopt = [](py::handle leaf) {
    PyObject* ours = adopted(leaf.inc_ref().ptr());
    return ours ? py::reinterpret_steal<py::object>(ours) : throw py::error_already_set();
  };
  return with_leaves(py::reinterpret_steal<py::object>(made), adopt).release().ptr();
  END_HANDLE_TH_ERRORS
}

template <typename Function>
Function function_of(const Stock& stock) {
  return reinterpret_cast<Function>(reinterpret_cast<void*>(stock.method.ml_meth));
}

PyObject* call_with_tuple(PyObject* self, PyObject* args, PyObject* kwargs) {
  const Stock& stock = *stock_by_self.at(self);
  HANDLE_TH_ERRORS
  if (needs_a_loan(std::array{args, kwargs})) {
    const py::object bound = py::reinterpret_steal<py::object>(
        PyMethod_New(call_with_a_loan.ptr(), stock.function.ptr()));
    return bound ? PyObject_Call(bound.ptr(), args, kwargs) : nullptr;
  }
  END_HANDLE_TH_ERRORS
  return with_results_adopted(function_of<PyCFunctionWithKeywords>(stock)(self, args, kwargs));
}

PyObject* call_with_vector(PyObject* self, PyObject* const* args, Py_ssize_t count,
                           PyObject* names) {
  const Stock& stock = *stock_by_self.at(self);
  HANDLE_TH_ERRORS
  if (needs_a_loan({args, args + count + (names ? PyTuple_GET_SIZE(names) : 0)})) {
    const py::object bound = py::reinterpret_steal<py::object>(
        PyMethod_New(call_with_a_loan.ptr(), stock.function.ptr()));
    return bound ? PyObject_Vectorcall(bound.ptr(), args, count, names) : nullptr;
  }
  END_HANDLE_TH_ERRORS
  return with_results_adopted(
      function_of<decltype(&call_with_vector)>(stock)(self, args, count, names));
}

void lend_in_calls_of(const py::handle& function) {
  if (!PyCFunction_Check(function.ptr())) return;
  PyMethodDef& method = *reinterpret_cast<PyCFunctionObject*>(function.ptr())->m_ml;
  PyObject* self = PyCFunction_GET_SELF(function.ptr());
  const bool is_pybinds =
      self && (PyCapsule_CheckExact(self) ||
               std::string_view(Py_TYPE(self)->tp_name).find("pybind11") != std::string_view::npos);
  void* ours = method.ml_flags == (METH_VARARGS | METH_KEYWORDS)
                   ? reinterpret_cast<void*>(&call_with_tuple)
               : method.ml_flags == (METH_FASTCALL | METH_KEYWORDS)
                   ? reinterpret_cast<void*>(&call_with_vector)
                   : nullptr;
  if (!is_pybinds || !ours || stock_by_self.count(self) > 0) return;
  auto* stock = new Stock{method};
  stock->method.ml_doc = nullptr;  // pybind11 frees it at each new overload.
  stock->function = py::reinterpret_steal<py::object>(PyCFunction_New(&stock->method, self));
  if (!stock->function) throw py::error_already_set();
  stock_by_self[self] = stock;
  method.ml_meth = reinterpret_cast<PyCFunction>(ours);
}

// Whether a library that has been loaded has the symbol, or depends on one that has.
bool reaches(const std::string& path, const char* symbol) {
  void* library = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  const bool found = library && dlsym(library, symbol);
  if (library) dlclose(library);
  return found;
}

}  // namespace

void bind_extensions(py::module_& module) {
  module.def("set_extension_caller", [](py::function call) { call_with_a_loan = call.release(); });
  module.def("lend_in_calls_of", &lend_in_calls_of);
  module.def("may_register_kernels",
             [](const std::string& path) { return reaches(path, "aoti_torch_device_type_cpu"); });
  module.def("may_take_tensors",
             [](const std::string& path) { return reaches(path, "THPVariableClass"); });
}

}  // namespace unimem
