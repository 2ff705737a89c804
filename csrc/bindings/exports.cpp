// Where Python hands a tensor's bytes to code that torch cannot see, or takes them from it.
//
// Note [Exports are seen in C]
// A program may have imported `to_dlpack` before us, or call TensorBase's methods directly, and a
// missed export would be a wrong value. So torch's C functions are wrapped in their method tables,
// which every reference to them goes through. Each wrapper leaves the arguments to torch.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/dlpack.h>
#include <torch/csrc/Storage.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

#include "base/flags.h"
#include "bindings/gpu_addresses.h"
#include "native/writes.h"
#include "pool/devices.h"
#include "storage/addresses.h"
#include "storage/doors.h"
#include "storage/origins.h"
#include "storage/shared_memory.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

// Null unless it is a dense tensor with bytes of its own in the host's memory.
const at::Tensor* host_tensor(PyObject* object) {
  if (!object || !THPVariable_Check(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  const bool plain = is_dense(tensor) && has_plain_bytes(tensor) && tensor.has_storage() &&
                     (tensor.is_cpu() || on_unimem(tensor));
  return plain ? &tensor : nullptr;
}

void note_native_address(const c10::Storage& storage, bool may_write) {
  if (storage) native::note_address(*storage.unsafeGetStorageImpl(), may_write);
}

void note_native_address(PyObject* tensor, bool may_write) {
  if (tensor && THPVariable_Check(tensor))
    note_native_address(storage_of(THPVariable_Unpack(tensor)), may_write);
}

py::handle has_torch_function;

// The override mostly calls the function again, and that call is ours to see.
bool is_overridden_in_python(PyObject* tensor) {
  if (THPVariable_CheckExact(tensor) && !at::impl::torch_function_mode_enabled()) return false;
  return has_torch_function(py::handle(tensor)).cast<bool>();
}

PyObject* gpus_address_or_null(PyObject* self) {
  const at::Tensor* tensor = flags::stands_for == c10::kCUDA ? host_tensor(self) : nullptr;
  if (!tensor || !on_unimem(*tensor) || tensor->numel() == 0 || is_overridden_in_python(self))
    return nullptr;
  const std::optional<uintptr_t> first = gpus_address_if_wanted(storage_of(*tensor));
  return first ? PyLong_FromSize_t(*first + tensor->storage_offset() * tensor->itemsize())
               : nullptr;
}

PyCFunction stock_data_ptr = nullptr;

// torch takes asking for the address as a write. See Note [An address may be compared or written
// through].
bool gives_address_as_it_is(const c10::Storage& storage, size_t offset) {
  if (storage.device_type() == kUnimem) return may_have_holder(*storage.unsafeGetStorageImpl());
  return note_address(storage, offset);
}

PyObject* read_data_ptr(PyObject* self, PyObject* unused) {
  HANDLE_TH_ERRORS
  note_native_address(self, /*may_write=*/true);
  if (PyObject* address = gpus_address_or_null(self)) return address;
  const at::Tensor* tensor = host_tensor(self);
  if (tensor && !is_overridden_in_python(self) &&
      gives_address_as_it_is(storage_of(*tensor), tensor->storage_offset() * tensor->itemsize())) {
    return PyLong_FromVoidPtr(const_cast<void*>(tensor->const_data_ptr()));
  }
  return stock_data_ptr(self, unused);
  END_HANDLE_TH_ERRORS
}

PyCFunction stock_const_data_ptr = nullptr;

PyObject* read_const_data_ptr(PyObject* self, PyObject* unused) {
  HANDLE_TH_ERRORS
  note_native_address(self, /*may_write=*/false);
  if (PyObject* address = gpus_address_or_null(self)) return address;
  if (const at::Tensor* tensor = host_tensor(self)) note_address_to_read(storage_of(*tensor));
  return stock_const_data_ptr(self, unused);
  END_HANDLE_TH_ERRORS
}

PyCFunction stock_storage_data_ptr = nullptr;

PyObject* read_storage_data_ptr(PyObject* self, PyObject* unused) {
  HANDLE_TH_ERRORS
  const c10::Storage& storage = THPStorage_Unpack(self);
  note_native_address(storage, /*may_write=*/true);
  if (storage && note_address(storage, /*offset=*/0))
    return PyLong_FromVoidPtr(const_cast<void*>(storage.data()));
  return stock_storage_data_ptr(self, unused);
  END_HANDLE_TH_ERRORS
}

PyCFunctionWithKeywords stock_numpy = nullptr;

PyObject* export_to_numpy(PyObject* self, PyObject* args, PyObject* kwargs) {
  HANDLE_TH_ERRORS
  const at::Tensor* tensor = host_tensor(self);
  if (!tensor || !tensor->is_cpu() || tensor->is_conj() || tensor->is_neg() ||
      is_overridden_in_python(self)) {
    return stock_numpy(self, args, kwargs);
  }
  const py::object token = py::cast(std::make_shared<Export>(tensor->storage()));
  auto array = py::reinterpret_steal<py::object>(stock_numpy(self, args, kwargs));
  if (array) py::detail::keep_alive_impl(array, token);
  return array.release().ptr();
  END_HANDLE_TH_ERRORS
}

template <typename Managed>
struct DlpackExport {
  static inline PyCFunctionWithKeywords stock = nullptr;

  static PyObject* make(PyObject* self, PyObject* args, PyObject* kwargs) {
    HANDLE_TH_ERRORS
    const auto named = [&](const char* name) {
      return kwargs ? PyDict_GetItemString(kwargs, name) : nullptr;
    };
    PyObject* exported = PyTuple_GET_SIZE(args) > 0 ? PyTuple_GET_ITEM(args, 0) : named("data");
    // Whoever names a device for the export has chosen it from the tensor's own.
    const bool names_a_device = named("dl_device") && named("dl_device") != Py_None;
    if (const py::object alias = names_a_device ? py::object() : as_the_gpus(exported))
      return call_with_first(stock, self, args, kwargs, "data", alias);
    if (named("copy") == Py_True) return stock(self, args, kwargs);
    note_native_address(exported, /*may_write=*/true);
    const at::Tensor* tensor = host_tensor(exported);
    if (!tensor) return stock(self, args, kwargs);
    auto token = std::make_unique<Export>(tensor->storage());
    PyObject* capsule = stock(self, args, kwargs);
    if (!capsule) return nullptr;
    attach(static_cast<Managed*>(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule))),
           std::move(token));
    return capsule;
    END_HANDLE_TH_ERRORS
  }

  static void attach(Managed* managed, std::unique_ptr<Export> token) {
    managed->manager_ctx =
        new DlpackExport{managed->manager_ctx, managed->deleter, std::move(token)};
    managed->deleter = [](Managed* ending) {
      const std::unique_ptr<DlpackExport> ours(static_cast<DlpackExport*>(ending->manager_ctx));
      ending->manager_ctx = ours->context;
      ours->deleter(ending);
    };
  }

  void* context;
  void (*deleter)(Managed*);
  std::unique_ptr<Export> token;
};

// DLPack's table of C functions, through which tvm-ffi and its kin take a tensor.
DLPackExchangeAPI stock_exchange, our_exchange;

// Those functions return zero, or set Python's error.
int with_export(void* object, c10::function_ref<int(void*, std::unique_ptr<Export>)> call) {
  HANDLE_TH_ERRORS
  if (const py::object alias = as_the_gpus(static_cast<PyObject*>(object)))
    return call(alias.ptr(), nullptr);
  note_native_address(static_cast<PyObject*>(object), /*may_write=*/true);
  const at::Tensor* tensor = host_tensor(static_cast<PyObject*>(object));
  return call(object, tensor ? std::make_unique<Export>(tensor->storage()) : nullptr);
  END_HANDLE_TH_ERRORS_RET(-1)
}

void watch_dlpacks_table(const py::object& tensor_type) {
  constexpr const char* attribute = "__dlpack_c_exchange_api__";
  const py::capsule stock = tensor_type.attr(attribute);
  our_exchange = stock_exchange = *stock.get_pointer<DLPackExchangeAPI>();
  our_exchange.managed_tensor_from_py_object_no_sync = [](void* object,
                                                          DLManagedTensorVersioned** made) {
    return with_export(object, [&](void* object, std::unique_ptr<Export> token) {
      const int failed = stock_exchange.managed_tensor_from_py_object_no_sync(object, made);
      if (!failed && token) DlpackExport<DLManagedTensorVersioned>::attach(*made, std::move(token));
      return failed;
    });
  };
  // Its view lasts only for the consumer's call, so it counts as one write.
  our_exchange.dltensor_from_py_object_no_sync = [](void* object, DLTensor* view) {
    return with_export(object, [&](void* shown, std::unique_ptr<Export> token) {
      const int failed = stock_exchange.dltensor_from_py_object_no_sync(shown, view);
      if (failed || (shown == object && !std::exchange(token, nullptr))) return failed;
      const at::Tensor& viewed = THPVariable_Unpack(static_cast<PyObject*>(object));
      view->shape = const_cast<int64_t*>(viewed.sizes().data());  // An alias's die with it.
      view->strides = const_cast<int64_t*>(viewed.strides().data());
      note_torchs_write(Ownership(), *storage_of(viewed).unsafeGetStorageImpl());
      return failed;
    });
  };
  our_exchange.managed_tensor_to_py_object_no_sync = [](DLManagedTensorVersioned* given,
                                                        void** made) {
    if (stock_exchange.managed_tensor_to_py_object_no_sync(given, made)) return -1;
    return (*made = adopted(static_cast<PyObject*>(*made))) ? 0 : -1;
  };
  tensor_type.attr(attribute) = py::capsule(&our_exchange, stock.name());
}

}  // namespace

void watch_exports() {
  constexpr int with_keywords = METH_VARARGS | METH_KEYWORDS;
  const py::object extension = py::module_::import("torch._C");
  const auto method = [&](const char* name, const char* type = "TensorBase") -> PyMethodDef& {
    const py::object found = extension.attr(type).attr(name);
    return *reinterpret_cast<PyMethodDescrObject*>(found.ptr())->d_method;
  };
  has_torch_function =
      py::object(py::module_::import("torch.overrides").attr("has_torch_function_unary")).release();
  using Plain = DlpackExport<DLManagedTensor>;
  using Versioned = DlpackExport<DLManagedTensorVersioned>;
  wrap(method("data_ptr"), METH_NOARGS, stock_data_ptr, &read_data_ptr);
  if (py::hasattr(extension.attr("TensorBase"), "const_data_ptr"))  // Older releases lack it.
    wrap(method("const_data_ptr"), METH_NOARGS, stock_const_data_ptr, &read_const_data_ptr);
  wrap(method("data_ptr", "StorageBase"), METH_NOARGS, stock_storage_data_ptr,
       &read_storage_data_ptr);
  watch_dlpacks_table(py::module_::import("torch").attr("Tensor"));
  wrap(method("numpy"), with_keywords, stock_numpy, &export_to_numpy);
  wrap(function_in(extension, "_to_dlpack"), with_keywords, Plain::stock, &Plain::make);
  wrap(function_in(extension, "_to_dlpack_versioned"), with_keywords, Versioned::stock,
       &Versioned::make);
}

void bind_exports(py::module_& module) {
  py::class_<Export, std::shared_ptr<Export>>(module, "Export")
      .def(py::init<const c10::Storage&>());
  module.def("export_slice", &export_slice);
  module.def("learn_storage_slices", &learn_storage_slices);
}

}  // namespace unimem
