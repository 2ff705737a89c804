// Where Python hands a tensor's bytes to code that torch cannot see, or takes them from it.
//
// Note [Exports are seen in C]
// A program may have imported `to_dlpack` before us, or call TensorBase's methods directly, and a
// missed export would be a wrong value. So torch's C functions are wrapped in their method tables,
// which every reference to them goes through. Each wrapper leaves the arguments to torch.
#include <ATen/dlpack.h>
#include <torch/csrc/autograd/python_variable.h>

#include <cstring>

#include "bindings/bindings.h"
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

py::handle has_torch_function;

// The override mostly calls the function again, and that call is ours to see.
bool is_overridden_in_python(PyObject* tensor) {
  return has_torch_function(py::handle(tensor)).cast<bool>();
}

template <typename Function>
void wrap(PyMethodDef& method, int flags, Function& stock, Function ours) {
  TORCH_CHECK(method.ml_flags == flags, "This torch's ", method.ml_name,
              " is not one that torch_unimem knows. Install a torch that it supports.");
  stock = reinterpret_cast<Function>(reinterpret_cast<void*>(method.ml_meth));
  method.ml_meth = reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(ours));
}

PyCFunction stock_data_ptr = nullptr;

// torch takes asking for the address as a write.
PyObject* read_data_ptr(PyObject* self, PyObject* unused) {
  HANDLE_TH_ERRORS
  const at::Tensor* tensor = host_tensor(self);
  if (tensor && may_have_holder(*storage_of(*tensor).unsafeGetStorageImpl()) &&
      !is_overridden_in_python(self)) {
    return PyLong_FromVoidPtr(const_cast<void*>(tensor->const_data_ptr()));
  }
  return stock_data_ptr(self, unused);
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
    const at::Tensor* tensor =
        host_tensor(PyTuple_GET_SIZE(args) > 0 ? PyTuple_GET_ITEM(args, 0) : named("data"));
    if (!tensor || named("copy") == Py_True) return stock(self, args, kwargs);
    auto token = std::make_unique<Export>(tensor->storage());
    PyObject* capsule = stock(self, args, kwargs);
    if (!capsule) return nullptr;
    auto* managed =
        static_cast<Managed*>(PyCapsule_GetPointer(capsule, PyCapsule_GetName(capsule)));
    managed->manager_ctx =
        new DlpackExport{managed->manager_ctx, managed->deleter, std::move(token)};
    managed->deleter = [](Managed* ending) {
      const std::unique_ptr<DlpackExport> ours(static_cast<DlpackExport*>(ending->manager_ctx));
      ending->manager_ctx = ours->context;
      ours->deleter(ending);
    };
    return capsule;
    END_HANDLE_TH_ERRORS
  }

  void* context;
  void (*deleter)(Managed*);
  std::unique_ptr<Export> token;
};

// from_numpy and frombuffer keep the bytes' owner in a lambda, which only an example can show us.
struct Borrower {
  const std::type_info* lambda;
  size_t offset;  // Of the owner's address in the std::function.
};
auto& borrowers = *new std::vector<Borrower>();
py::handle size_or_base, is_unheld_batch;

const std::function<void(void*)>* deleter_function(const c10::Storage& storage) {
  using Context = c10::InefficientStdFunctionContext;
  static const c10::DeleterFnPtr known =
      Context::makeDataPtr(nullptr, [](void*) {}, c10::kCPU).get_deleter();
  const auto* context = storage.data_ptr().cast_context<Context>(known);
  return context ? &context->deleter_ : nullptr;
}

PyObject* word_at(const std::function<void(void*)>& function, size_t offset) {
  PyObject* word = nullptr;
  std::memcpy(&word, reinterpret_cast<const char*>(&function) + offset, sizeof(word));
  return word;
}

void learn_borrower(const c10::Storage& example, const py::object& owner) {
  const auto* function = deleter_function(example);
  for (size_t offset = 0; function && offset < sizeof(*function); offset += sizeof(void*)) {
    if (word_at(*function, offset) != owner.ptr()) continue;
    return borrowers.push_back({&function->target_type(), offset});
  }
}

size_t size_of_unheld_owner(const c10::Storage& storage) {
  if (is_shared_memory(storage.data_ptr())) {
    const py::gil_scoped_acquire gil;
    return is_unheld_batch(storage).cast<bool>() ? storage.nbytes() : 0;
  }
  const auto* function = deleter_function(storage);
  for (const Borrower& borrower : borrowers) {
    if (!function || function->target_type() != *borrower.lambda) continue;
    const py::gil_scoped_acquire gil;
    // Each link of the chain is held by the one before it alone.
    for (PyObject* owner = word_at(*function, borrower.offset); Py_REFCNT(owner) == 1;) {
      const py::object next = size_or_base(py::handle(owner));
      if (py::isinstance<py::int_>(next)) return next.cast<size_t>();
      owner = next.ptr();
    }
  }
  return 0;
}

}  // namespace

void watch_exports() {
  constexpr int with_keywords = METH_VARARGS | METH_KEYWORDS;
  const py::object extension = py::module_::import("torch._C");
  const auto method = [&](const char* name) -> PyMethodDef& {
    const py::object found = extension.attr("TensorBase").attr(name);
    return *reinterpret_cast<PyMethodDescrObject*>(found.ptr())->d_method;
  };
  const auto function = [&](const char* name) -> PyMethodDef& {
    const py::object found = extension.attr(name);
    TORCH_CHECK(PyCFunction_Check(found.ptr()), "torch._C.", name,
                " has been replaced. Import torch_unimem before the library that does so.");
    return *reinterpret_cast<PyCFunctionObject*>(found.ptr())->m_ml;
  };
  has_torch_function =
      py::object(py::module_::import("torch.overrides").attr("has_torch_function_unary")).release();
  using Plain = DlpackExport<DLManagedTensor>;
  using Versioned = DlpackExport<DLManagedTensorVersioned>;
  wrap(method("data_ptr"), METH_NOARGS, stock_data_ptr, &read_data_ptr);
  wrap(method("numpy"), with_keywords, stock_numpy, &export_to_numpy);
  wrap(function("_to_dlpack"), with_keywords, Plain::stock, &Plain::make);
  wrap(function("_to_dlpack_versioned"), with_keywords, Versioned::stock, &Versioned::make);
}

void bind_exports(py::module_& module) {
  py::class_<Export, std::shared_ptr<Export>>(module, "Export")
      .def(py::init<const c10::Storage&>());
  module.def("export_slice", &export_slice);
  module.def("learn_storage_slices", &learn_storage_slices);
  module.def("learn_borrower", &learn_borrower);
  module.def("set_owner_questions", [](py::function of_an_owner, py::function of_a_batch) {
    size_or_base = of_an_owner.release();
    is_unheld_batch = of_a_batch.release();
    size_if_unheld = &size_of_unheld_owner;
  });
}

}  // namespace unimem
