#include "bindings/gpu_addresses.h"

#include <torch/csrc/Event.h>
#include <torch/csrc/autograd/python_variable.h>

#include "base/flags.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/marker.h"
#include "ordering/queue.h"
#include "pool/devices.h"
#include "tensor/given_addresses.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

py::handle only_tells_apart;

const at::Tensor* plain_tensor(PyObject* object) {
  if (flags::stands_for != c10::kCUDA || !object || !THPVariable_Check(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  return is_dense(tensor) && has_plain_bytes(tensor) ? &tensor : nullptr;
}

PyCFunction stock_from_dlpack = nullptr;

PyObject* import_from_dlpack(PyObject* self, PyObject* capsule) {
  return adopted(stock_from_dlpack(self, capsule));
}

// torch would take such an array for one of the stock device, and copy it to ours.
constexpr std::pair<const char*, const char*> kConstructors[] = {
    {"as_tensor", "data"}, {"tensor", "data"}, {"asarray", "obj"}};
PyCFunctionWithKeywords stock_constructors[std::size(kConstructors)];

template <size_t kWhich>
PyObject* construct(PyObject* self, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  const char* name = kConstructors[kWhich].second;
  PyObject* given = PyTuple_GET_SIZE(args) > 0 ? PyTuple_GET_ITEM(args, 0)
                    : kwargs                   ? PyDict_GetItemString(kwargs, name)
                                               : nullptr;
  const bool is_capsule = given && kWhich == 2 && PyCapsule_CheckExact(given);
  const bool is_foreign = given && !THPVariable_Check(given) && !means_the_stock_gpu() &&
                          (is_capsule || PyObject_HasAttrString(given, "__cuda_array_interface__"));
  const Engine* engine = is_foreign ? engine_meant_by_the_program() : nullptr;
  if (!engine) return stock_constructors[kWhich](self, args, kwargs);
  const py::dict on_the_gpu(py::arg("device") = engine->device());
  const auto view = py::reinterpret_steal<py::object>(
      adopted(is_capsule ? stock_from_dlpack(nullptr, given)
                         : stock_constructors[0](self, py::make_tuple(py::handle(given)).ptr(),
                                                 on_the_gpu.ptr())));
  if (!view) return nullptr;
  if (kWhich != 1)
    return call_with_first(stock_constructors[kWhich], self, args, kwargs, name, view);
  // torch.tensor() warns of a tensor, where it would not of the array.
  const py::dict options = kwargs ? py::handle(kwargs).attr("copy")() : py::dict();
  options.attr("pop")(name, py::none()), options.attr("pop")("pin_memory", py::none());
  options["copy"] = true;
  return stock_constructors[2](self, py::make_tuple(view).ptr(), options.ptr());
  END_HANDLE_TH_ERRORS
}

void adopt_arrays() {
  const py::object extension = py::module_::import("torch._C");
  wrap(function_in(extension, "_from_dlpack"), METH_O, stock_from_dlpack, &import_from_dlpack);
  const PyCFunctionWithKeywords ours[] = {&construct<0>, &construct<1>, &construct<2>};
  for (size_t i = 0; i < std::size(ours); ++i) {
    PyMethodDef& method = function_in(extension.attr("_VariableFunctions"), kConstructors[i].first);
    wrap(method, METH_VARARGS | METH_KEYWORDS | METH_STATIC, stock_constructors[i], ours[i]);
  }
}

}  // namespace

std::optional<uintptr_t> gpus_address_if_wanted(const c10::Storage& storage) {
  if (!only_tells_apart || storage.device_type() != kUnimem) return std::nullopt;
  if (!has_given_address(storage) && only_tells_apart().cast<bool>()) return std::nullopt;
  Engine* engine = engine_meant_by_the_program();
  if (!engine) return std::nullopt;
  return reinterpret_cast<uintptr_t>(give_address(*engine, storage));
}

py::object as_the_gpus(PyObject* object) {
  const at::Tensor* tensor = plain_tensor(object);
  Engine* engine = tensor && on_unimem(*tensor) ? engine_meant_by_the_program() : nullptr;
  return engine ? py::cast(alias_at_given_address(*engine, *tensor)) : py::object();
}

PyObject* adopted(PyObject* made) {
  const auto held = py::reinterpret_steal<py::object>(made);
  HANDLE_TH_ERRORS
  const at::Tensor* tensor = plain_tensor(made);
  Engine* engine = tensor && tensor->is_cuda() && !means_the_stock_gpu()
                       ? engine_meant_by_the_program()
                       : nullptr;
  if (!engine || tensor->device() != engine->device() || tensor->requires_grad())
    return Py_XNewRef(made);
  return py::cast(adopt_foreign(*engine, *tensor)).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyObject* call_with_first(PyCFunctionWithKeywords function, PyObject* self, PyObject* args,
                          PyObject* kwargs, const char* name, const py::object& first) {
  if (PyTuple_GET_SIZE(args) == 0) {
    const py::dict options = py::handle(kwargs).attr("copy")();
    options[name] = first;
    return function(self, args, options.ptr());
  }
  const py::list changed(py::reinterpret_borrow<py::object>(args));
  changed[0] = first;
  return function(self, py::tuple(changed).ptr(), kwargs);
}

void bind_gpu_addresses(py::module_& module) {
  module.def("give_gpu_addresses", checked([](py::function is_only_compared) {
               only_tells_apart = is_only_compared.release();
               adopt_arrays();
             }));
  module.def("has_given_address", py::overload_cast<const c10::Storage&>(&has_given_address));
  module.def("gpus_address_if_wanted", checked(gpus_address_if_wanted));
  module.def("as_the_gpus", checked([](const py::object& tensor) {
               const py::object alias = as_the_gpus(tensor.ptr());
               return alias ? alias : tensor;
             }));
  module.def("is_engine_meant", []() -> std::optional<bool> {
    if (flags::stands_for == c10::kCUDA && queue::is_choice_pending()) return std::nullopt;
    return engine_meant_by_the_program() != nullptr;
  });
  module.def("handle_of_event", [](const py::handle& event) -> uintptr_t {
    if (!THPEvent_Check(event.ptr())) throw py::type_error("Expected a torch.Event.");
    const c10::Event& ours = reinterpret_cast<THPEvent*>(event.ptr())->event;
    auto* marker = ours.device_type() == kUnimem ? static_cast<Marker*>(ours.eventId()) : nullptr;
    return marker ? reinterpret_cast<uintptr_t>(marker->give_handle()) : 0;
  });
}

}  // namespace unimem
