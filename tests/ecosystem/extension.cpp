// A third party's op: a CPU kernel that reads raw pointers, and a C++ autograd function.
#include <ATen/ops/empty_like.h>
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>

namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

at::Tensor cube_cpu(const at::Tensor& input) {
  TORCH_CHECK(input.is_cpu(), "CPU only");
  const at::Tensor x = input.contiguous();
  at::Tensor result = at::empty_like(x);
  std::transform(x.const_data_ptr<double>(), x.const_data_ptr<double>() + x.numel(),
                 result.mutable_data_ptr<double>(), [](double v) { return v * v * v; });
  return result;
}

struct Cube : torch::autograd::Function<Cube> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& x) {
    static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("third_party::cube", "");
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    context->save_for_backward({x});
    return op.typed<at::Tensor(const at::Tensor&)>().call(x);
  }
  static variable_list backward(AutogradContext* context, variable_list gradients) {
    return {context->get_saved_variables()[0].square().mul(3).mul(gradients[0])};
  }
};

}  // namespace

// A write that passes no dispatcher.
extern "C" void zero_first(at::TensorImpl* tensor) {
  *static_cast<float*>(tensor->mutable_data()) = 0;
}

TORCH_LIBRARY(third_party, library) {
  library.def("cube(Tensor x) -> Tensor");
  library.impl("cube", c10::DispatchKey::CPU, cube_cpu);
  library.impl("cube", c10::DispatchKey::Autograd,
               [](const at::Tensor& x) { return Cube::apply(x); });
}
