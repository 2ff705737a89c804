// The part of patches/triton.py that runs at every launch.
#include <torch/csrc/autograd/python_variable.h>

#include "bindings/bindings.h"
#include "ordering/queue.h"

namespace unimem {
namespace {

// Launches with equal keys have the same plan. `constants` has positions and names, and `kind_of`
// is asked about whatever is no plain tensor, integer or constant.
py::tuple key_of_launch(const py::tuple& args, const py::dict& kwargs, const py::set& constants,
                        const py::function& kind_of) {
  py::tuple key(1 + args.size() + 2 * kwargs.size());
  Py_ssize_t filled = 0;
  const auto append = [&](py::object part) {
    PyTuple_SET_ITEM(key.ptr(), filled++, part.release().ptr());
  };
  const auto kind_at = [&](py::handle place, py::handle value) -> py::object {
    if (constants.contains(place)) return py::reinterpret_borrow<py::object>(value);
    if (PyLong_CheckExact(value.ptr()))
      return py::bool_(value.equal(py::int_(1)));  // It is folded.
    if (!THPVariable_CheckExact(value.ptr())) return kind_of(value);
    const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
    // Negative, so that it equals no bool.
    return py::int_(
        ~(static_cast<int>(tensor.scalar_type()) << 8 | static_cast<int>(tensor.device().type())));
  };
  append(py::int_(reinterpret_cast<uintptr_t>(queue::chosen_engine())));
  for (size_t i = 0; i < args.size(); ++i) append(kind_at(py::int_(i), args[i]));
  for (const auto& [name, value] : kwargs)
    append(py::reinterpret_borrow<py::object>(name)), append(kind_at(name, value));
  return key;
}

}  // namespace

void bind_triton(py::module_& module) {
  module.def("key_of_launch", &key_of_launch);
}

}  // namespace unimem
