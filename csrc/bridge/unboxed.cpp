// Unboxed kernels for the ops that small tensors meet most, where boxing would cost as much as the
// op. On the cpu engine they lend plain operands directly, and hand any other call to the bridge.
//
// An op may be here if it ignores requires_grad, returns only new tensors or its first operand, and
// writes nothing else and no shape. torch's structured ops are all like that.
#include <ATen/TracerMode.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/abs_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/amax_ops.h>
#include <ATen/ops/argmax_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/clamp_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/cumsum_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/gather_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/linalg_vector_norm_ops.h>
#include <ATen/ops/masked_fill_ops.h>
#include <ATen/ops/max_ops.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>
#include <ATen/ops/mse_loss_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/nll_loss_forward_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/scatter_ops.h>
#include <ATen/ops/softplus_ops.h>
#include <ATen/ops/sort_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/topk_ops.h>
#include <ATen/ops/tril_ops.h>
#include <ATen/ops/where_ops.h>
#include <ATen/ops/zero_ops.h>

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

// Whether a call's arguments allow Loan::lend_bare(). A mutable one is written, and comes first.
struct ShortCut {
  bool allows(const at::Tensor& operand) {
    constexpr c10::DispatchKeySet harmless(
        {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1,
         c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutocastPrivateUse1});
    const c10::TensorImpl& impl = *operand.unsafeGetTensorImpl();
    if (!on_unimem(operand)) return impl.is_wrapped_number();
    if (operands++ == 0) device = impl.device();
    if ((impl.key_set() | harmless) != harmless || impl.device() != device) return false;
    const c10::Storage& bytes = impl.unsafe_storage();
    // See Note [Lent aliases keep their identity].
    if (written && written->storage().data() == bytes.data()) return false;
    if (follows_versions(bytes)) warn_of_host_write(op, operand);
    return !is_cow(bytes);
  }
  bool allows(at::Tensor& operand) {
    if (!on_unimem(operand) || !allows(std::as_const(operand))) return false;
    written = &operand;
    return true;
  }
  bool allows(const at::ITensorListRef& list) {
    return std::all_of(list.begin(), list.end(), [&](const at::Tensor& operand) {
      return on_unimem(operand) && allows(operand);
    });
  }
  bool allows(const std::optional<at::Tensor>& operand) {
    return !operand || !operand->defined() || allows(*operand);
  }
  bool allows(const auto&) { return true; }

  std::string_view op;
  c10::Device device = c10::kCPU;
  size_t operands = 0;
  const at::Tensor* written = nullptr;
};

const at::Tensor& bare(Loan& loan, const at::Tensor& operand) {
  return on_unimem(operand) ? loan.lend_bare(operand) : operand;
}
at::Tensor& bare(Loan& loan, at::Tensor& operand) {
  return const_cast<at::Tensor&>(loan.lend_bare(operand));
}
at::ITensorListRef bare(Loan& loan, const at::ITensorListRef& operands) {
  return loan.lend_bare(operands);
}
std::optional<at::Tensor> bare(Loan& loan, const std::optional<at::Tensor>& operand) {
  return operand ? std::optional(bare(loan, *operand)) : std::nullopt;
}
const auto& bare(Loan&, const auto& other) {
  return other;
}

at::Tensor taken_back(Loan& loan, c10::Device device, at::Tensor result) {
  return loan.take_back(std::move(result), device);
}
template <typename... Results>
std::tuple<Results...> taken_back(Loan& loan, c10::Device device, std::tuple<Results...> results) {
  return std::apply(
      [&](Results&... each) { return std::tuple(loan.take_back(std::move(each), device)...); },
      results);
}

template <typename Signature>
class Unboxed;

template <typename Result, typename... Parameters>
class Unboxed<Result(Parameters...)> {
 public:
  using Signature = Result(Parameters...);

  explicit Unboxed(const c10::OperatorHandle& op)
      : op_(op.typed<Signature>()),
        boxed_(op.schema().name() == "aten::copy_"
                   ? c10::BoxedKernel::makeFromFunction<&bridge_copy>()
                   : c10::BoxedKernel::makeFromFunction<&bridge>()) {}

  Result operator()(c10::DispatchKeySet keys, Parameters... arguments) const {
    ShortCut cut{op_.schema().name()};
    if (!queue::chosen_engine() && !at::tracer::impl::is_dispatch_enabled() &&
        (cut.allows(arguments) && ...) && cut.operands > 0 &&
        !queue::active_engine(cut.device.index())) {
      Loan loan(/*engine=*/nullptr, Loan::Term::TorchKernel);
      if (loan.has_spares(cut.operands)) {
        const audit::Span span(cut.op);
        queue::fence();
        audit::note_cpu_op();
        if (cut.written) warn_of_device_write(cut.op, *cut.written);
        const ResultScope results(cut.device);
        const HostAutocast autocast;
        constexpr c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
        if constexpr (std::is_reference_v<Result>) {
          op_.redispatch(cpu, bare(loan, arguments)...);
          return std::get<0>(std::tie(arguments...));
        } else {
          return taken_back(loan, cut.device, op_.redispatch(cpu, bare(loan, arguments)...));
        }
      }
    }
    return c10::impl::BoxedKernelWrapper<Signature>::call(boxed_, op_, keys, arguments...);
  }

 private:
  const c10::TypedOperatorHandle<Signature> op_;
  const c10::BoxedKernel boxed_;
};

bool is_structured(const c10::OperatorHandle& op) {
  return op.schema().name().starts_with("aten::") &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CPU) &&
         op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional);
}

// torch derives an op's C++ signature from just this much of its schema.
bool have_one_signature(const c10::FunctionSchema& a, const c10::FunctionSchema& b) {
  const auto alike = [](const c10::Argument& x, const c10::Argument& y) {
    return *x.real_type() == *y.real_type() && !x.alias_info() == !y.alias_info();
  };
  return std::ranges::equal(a.arguments(), b.arguments(), alike) &&
         std::ranges::equal(a.returns(), b.returns(), alike);
}

template <typename Signature>
void register_with_its_like(const c10::OperatorHandle& model,
                            const std::vector<c10::OperatorHandle>& structured) {
  const auto add = [](const c10::OperatorHandle& op) {
    if (op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) return;
    kernels_for("aten", c10::DispatchKey::PrivateUse1)
        .impl(c10::toString(op.operator_name()).c_str(), Unboxed<Signature>(op));
  };
  add(model);
  for (const c10::OperatorHandle& op : structured) {
    if (have_one_signature(op.schema(), model.schema())) add(op);
  }
}

template <typename... Ops>
void register_with_their_like() {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> structured;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (op && is_structured(*op)) structured.push_back(*op);
  }
  (register_with_its_like<typename Ops::schema>(
       dispatcher.findSchemaOrThrow(Ops::name, Ops::overload_name), structured),
   ...);
}

}  // namespace

// These ops, and every structured one that has the signature of one of them.
void register_unboxed_ops() {
  using namespace at::_ops;
  register_with_their_like<
      relu, at::_ops::abs, mul_Tensor, add_Tensor, pow_Tensor_Scalar, gelu, clamp, softplus,
      where_self, addcmul, addmm, sum_dim_IntList, amax, argmax, cumsum, max_dim, topk, sort_stable,
      linalg_vector_norm, _softmax, tril, mse_loss, cat, index_select, gather, scatter_src,
      native_layer_norm, nll_loss_forward, max_pool2d_with_indices, relu_, zero_, fill__Scalar,
      mul__Tensor, add__Tensor, addcmul_, addmm_, masked_fill__Scalar, copy_>();
}

}  // namespace unimem
