// Tensor.to spends as long on parsing its arguments as a move takes. So a call that only names the
// other side of a move skips the parser, and all others go on to torch's. The method object stays
// the same, since Dynamo and __torch_function__ know it by identity.
#include <ATen/PythonTorchFunctionTLS.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/device_lazy_init.h>

#include "bindings/bindings.h"
#include "pool/devices.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

PyCFunctionWithKeywords torchs_to = nullptr, torchs_cpu = nullptr;

std::optional<c10::Device> plain_device(PyObject* argument) {
  if (THPDevice_Check(argument)) return reinterpret_cast<THPDevice*>(argument)->device;
  if (!PyUnicode_CheckExact(argument)) return std::nullopt;
  if (PyUnicode_CompareWithASCIIString(argument, "unimem") == 0) return kUnimem;
  if (PyUnicode_CompareWithASCIIString(argument, "cpu") == 0) return c10::kCPU;
  return std::nullopt;
}

bool is_plain_move(PyObject* self, c10::Device device) {
  return THPVariable_CheckExact(self) &&
         (device.type() == kUnimem || (device.is_cpu() && on_unimem(THPVariable_Unpack(self)))) &&
         !at::impl::torch_function_mode_enabled();
}

PyObject* move_directly(PyObject* self, c10::Device device) {
  HANDLE_TH_ERRORS
  const at::Tensor& tensor = THPVariable_Unpack(self);
  torch::utils::maybe_initialize_device(device);
  at::Tensor moved;
  {
    const py::gil_scoped_release others_may_run;
    moved = tensor.to(tensor.options().device(device));
  }
  return THPVariable_Wrap(std::move(moved));
  END_HANDLE_TH_ERRORS
}

PyObject* tensor_to(PyObject* self, PyObject* arguments, PyObject* keywords) {
  if (!keywords && PyTuple_GET_SIZE(arguments) == 1) {
    const auto device = plain_device(PyTuple_GET_ITEM(arguments, 0));
    if (device && is_plain_move(self, *device)) return move_directly(self, *device);
  }
  return torchs_to(self, arguments, keywords);
}

PyObject* tensor_cpu(PyObject* self, PyObject* arguments, PyObject* keywords) {
  if (!keywords && PyTuple_GET_SIZE(arguments) == 0 && is_plain_move(self, c10::kCPU)) {
    return move_directly(self, c10::kCPU);
  }
  return torchs_cpu(self, arguments, keywords);
}

void put_in_front(const char* name, PyCFunctionWithKeywords ours, PyCFunctionWithKeywords& torchs) {
  const py::object method = py::handle(THPVariableClass).attr(name);
  if (!Py_IS_TYPE(method.ptr(), &PyMethodDescr_Type)) return;  // Another library has replaced it.
  PyMethodDef& definition = *reinterpret_cast<PyMethodDescrObject*>(method.ptr())->d_method;
  if (definition.ml_flags != (METH_VARARGS | METH_KEYWORDS)) return;
  using Any = void (*)();
  torchs = reinterpret_cast<PyCFunctionWithKeywords>(reinterpret_cast<Any>(definition.ml_meth));
  definition.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<Any>(ours));
}

}  // namespace

void register_direct_move() {
  put_in_front("to", &tensor_to, torchs_to);
  put_in_front("cpu", &tensor_cpu, torchs_cpu);
}

}  // namespace unimem
