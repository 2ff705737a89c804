// Unboxed kernels for the ops that small tensors meet most, where the bridge's own cost would show.
// Each op here writes no operand, returns one new tensor, and ignores requires_grad.
#include <ATen/ops/_log_softmax_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/argmax_ops.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/exp_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/sigmoid_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/sqrt_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/tanh_ops.h>

#include "base/audit.h"
#include "base/library.h"
#include "bridge/bridge.h"
#include "engines/queue.h"
#include "move/shared_writes.h"
#include "pool/allocators.h"
#include "storage/copy_on_write.h"
#include "tensor/loan.h"

namespace unimem {
namespace {

// Whether a call's arguments allow Loan::lend_to_read().
struct ShortCut {
  bool allows(const at::Tensor& operand) {
    constexpr c10::DispatchKeySet harmless(
        {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1,
         c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutocastPrivateUse1});
    const c10::TensorImpl& impl = *operand.unsafeGetTensorImpl();
    if (!on_unimem(operand)) return impl.is_wrapped_number();
    if (operands++ == 0) device = impl.device();
    if ((impl.key_set() | harmless) != harmless || impl.device() != device) return false;
    if (follows_versions(impl.unsafe_storage())) warn_of_host_write(op, operand);
    return !is_cow(impl.unsafe_storage());
  }
  bool allows(const at::ITensorListRef& list) {
    return std::all_of(list.begin(), list.end(), [&](const at::Tensor& operand) {
      return on_unimem(operand) && allows(operand);
    });
  }
  bool allows(const std::optional<at::Tensor>&) = delete;
  bool allows(const auto&) { return true; }

  std::string_view op;
  c10::Device device = c10::kCPU;
  size_t operands = 0;
};

const at::Tensor& to_read(Loan& loan, const at::Tensor& operand) {
  return on_unimem(operand) ? loan.lend_to_read(operand) : operand;
}
at::ITensorListRef to_read(Loan& loan, const at::ITensorListRef& operands) {
  return loan.lend_to_read(operands);
}
const auto& to_read(Loan&, const auto& other) {
  return other;
}

template <typename Op, typename Signature = typename Op::schema>
struct Unboxed;

template <typename Op, typename... Parameters>
struct Unboxed<Op, at::Tensor(Parameters...)> {
  static at::Tensor call(c10::DispatchKeySet keys, Parameters... arguments) {
    ShortCut cut{Op::name};
    if (!queue::chosen_engine() && (cut.allows(arguments) && ...) && cut.operands > 0 &&
        !queue::active_engine(cut.device.index())) {
      Loan loan(/*engine=*/nullptr, Loan::Term::TorchKernel);
      if (loan.has_spares(cut.operands)) {
        const audit::Span span(Op::name);
        queue::fence();
        audit::note_cpu_op();
        const ResultScope results(cut.device);
        const HostAutocast autocast;
        constexpr c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
        return loan.take_back(Op::redispatch(cpu, to_read(loan, arguments)...), cut.device);
      }
    }
    static const auto op =
        c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    return c10::impl::BoxedKernelWrapper<typename Op::schema>::call(
        c10::BoxedKernel::makeFromFunction<&bridge>(), op, keys, arguments...);
  }

  static void add_to(torch::Library& kernels) {
    const std::string name = c10::toString(c10::OperatorName(Op::name, Op::overload_name));
    kernels.impl(name.c_str(), TORCH_FN(call));
  }
};

template <typename... Ops>
void register_unboxed() {
  (Unboxed<Ops>::add_to(kernels_for("aten", c10::DispatchKey::PrivateUse1)), ...);
}

}  // namespace

void register_unboxed_ops() {
  namespace ops = at::_ops;
  register_unboxed<ops::add_Tensor, ops::sub_Tensor, ops::mul_Tensor, ops::div_Tensor, ops::neg,
                   ops::exp, ops::sqrt, ops::rsqrt, ops::pow_Tensor_Scalar, ops::relu, ops::gelu,
                   ops::silu, ops::tanh, ops::sigmoid, ops::sum_dim_IntList, ops::mean_dim,
                   ops::argmax, ops::_softmax, ops::_log_softmax, ops::mm, ops::bmm, ops::addmm,
                   ops::cat, ops::index_select>();
}

}  // namespace unimem
