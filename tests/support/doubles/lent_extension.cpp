// An extension as libraries write them: it is called past the dispatcher, and checks the device.
#include <ATen/ops/mul.h>
#include <torch/csrc/utils/pybind.h>

namespace {

bool wants_cuda = false;

void check(const at::Tensor& tensor) {
  TORCH_CHECK(wants_cuda ? tensor.is_cuda() : tensor.is_cpu(), "on the wrong device");
}

struct Scaler {
  at::Tensor factor;
  at::Tensor apply(const at::Tensor& x) const { return check(x), at::mul(x, factor); }
};

}  // namespace

PYBIND11_MODULE(lent_extension, module) {
  module.def("want_cuda", [](bool value) { wants_cuda = value; });
  module.def(
      "product",
      [](const at::Tensor& a, const at::Tensor& b) { return check(a), check(b), at::mul(a, b); },
      py::arg("a"), py::arg("b"));
  module.def("fill_all", [](const std::vector<at::Tensor>& tensors, double value) {
    for (const at::Tensor& tensor : tensors) check(tensor), tensor.fill_(value);
  });
  module.def("grow_into", [](const at::Tensor& x, const at::Tensor& out) {
    return check(out), std::pair(out.resize_(x.sizes()).copy_(x), x.t());
  });
  module.def("scale", [](const at::Tensor& a, const at::Tensor& b) { return a.mul_(b).exp_(); });
  module.def("transposed", [](const at::Tensor& x) { return x.t(); });
  module.def("descend",
             [](const at::Tensor& weight) { check(weight.grad()), weight.sub_(weight.grad()); });
  module.def("square", [](const at::Tensor& x) { return x.mm(x); });
  module.def("draw",
             [](const at::Tensor& x, const at::Generator& from) { x.uniform_(0, 1, from); });
  module.def("call", [](const py::function& function, const at::Tensor& x) { return function(x); });
  // As a Metal kernel does, it asks for no mutable pointer.
  module.def("zero_unseen", [](const at::Tensor& x) {
    std::memset(const_cast<void*>(x.const_data_ptr()), 0, x.nbytes());
  });
  py::class_<Scaler>(module.def_submodule("inner"), "Scaler")
      .def(py::init<at::Tensor>())
      .def_readwrite("factor", &Scaler::factor)
      .def("apply", &Scaler::apply);
}
