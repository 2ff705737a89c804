// Unboxed kernels for the ops that small tensors meet most, where boxing would cost as much as the
// op. They make a plain call with bare aliases, and hand any other call to the bridge.
//
// An op may be here if it ignores requires_grad, and returns only numbers, new tensors or the one
// operand that it writes. torch's structured and pointwise ops, and their other overloads, are all
// like that.
#include <ATen/TracerMode.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/_index_put_impl_ops.h>
#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/_softmax_backward_data_ops.h>
#include <ATen/ops/_softmax_ops.h>
#include <ATen/ops/abs_ops.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/amax_ops.h>
#include <ATen/ops/argmax_ops.h>
#include <ATen/ops/avg_pool2d_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/clamp_ops.h>
#include <ATen/ops/complex_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/count_nonzero_ops.h>
#include <ATen/ops/cumsum_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/dot_ops.h>
#include <ATen/ops/equal_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/gather_ops.h>
#include <ATen/ops/gelu_ops.h>
#include <ATen/ops/hardtanh_ops.h>
#include <ATen/ops/index_ops.h>
#include <ATen/ops/index_select_ops.h>
#include <ATen/ops/linalg_vector_norm_ops.h>
#include <ATen/ops/masked_fill_ops.h>
#include <ATen/ops/max_ops.h>
#include <ATen/ops/max_pool2d_with_indices_ops.h>
#include <ATen/ops/mse_loss_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/native_layer_norm_ops.h>
#include <ATen/ops/nll_loss_forward_ops.h>
#include <ATen/ops/normal_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/relu_ops.h>
#include <ATen/ops/scatter_ops.h>
#include <ATen/ops/softplus_ops.h>
#include <ATen/ops/sort_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/topk_ops.h>
#include <ATen/ops/trace_ops.h>
#include <ATen/ops/tril_ops.h>
#include <ATen/ops/uniform_ops.h>
#include <ATen/ops/where_ops.h>
#include <ATen/ops/zero_ops.h>

#include "base/audit.h"
#include "base/library.h"
#include "bridge/bridge.h"
#include "bridge/placement.h"
#include "bridge/plain_call.h"

namespace unimem {
namespace {

using Indices = c10::List<std::optional<at::Tensor>>;

// A mutable argument is written.
bool admit(PlainCall& call, at::Tensor& operand) {
  return call.admit(operand, /*written=*/true);
}
bool admit(PlainCall& call, const at::Tensor& operand) {
  return call.admit(operand, /*written=*/false);
}
bool admit(PlainCall& call, const std::optional<at::Tensor>& operand) {
  return !operand || admit(call, *operand);
}
bool admit(PlainCall& call, const at::ITensorListRef& list) {
  return !list.empty() && std::all_of(list.begin(), list.end(), [&](const at::Tensor& operand) {
    return on_unimem(operand) && call.admit(operand, /*written=*/false, /*apart=*/true);
  });
}
bool admit(PlainCall& call, const Indices& list) {
  for (const auto& element : list) {
    const c10::IValue& index = element.get();  // The list's own, where any other access copies.
    if (index.isTensor() && !admit(call, index.toTensor())) return false;
  }
  return true;
}
bool admit(PlainCall&, const std::optional<at::Generator>& generator) {
  return !generator;
}
bool admit(PlainCall&, const auto&) {
  return true;
}

at::Tensor& lent(PlainCall& call, at::Tensor& operand) {
  return const_cast<at::Tensor&>(call.alias_of(operand));
}
const at::Tensor& lent(PlainCall& call, const at::Tensor& operand) {
  return call.alias_of(operand);
}
std::optional<at::Tensor> lent(PlainCall& call, const std::optional<at::Tensor>& operand) {
  return operand ? std::optional(call.alias_of(*operand)) : std::nullopt;
}
at::ITensorListRef lent(PlainCall& call, const at::ITensorListRef& list) {
  const at::Tensor* last = nullptr;
  for (const at::Tensor& operand : list) last = &call.alias_of(operand);
  return at::TensorList(last + 1 - list.size(), list.size());
}
Indices lent(PlainCall& call, const Indices& list) {
  Indices aliases;
  aliases.reserve(list.size());
  for (const std::optional<at::Tensor>& index : list) aliases.push_back(lent(call, index));
  return aliases;
}
const auto& lent(PlainCall&, const auto& other) {
  return other;
}

// It comes first, or last as an `out`.
at::Tensor& written_one(auto&... arguments) {
  const auto all = std::tie(arguments...);
  constexpr bool first = std::is_same_v<decltype(std::get<0>(all)), at::Tensor&>;
  return std::get<first ? 0 : sizeof...(arguments) - 1>(all);
}

at::Tensor taken_back(PlainCall& call, at::Tensor& result) {
  return call.take_back(std::move(result));
}
template <typename Number>
  requires std::is_same_v<Number, bool> || std::is_same_v<Number, at::Scalar>
Number taken_back(PlainCall&, Number& result) {
  return result;
}
template <typename... Results>
std::tuple<Results...> taken_back(PlainCall& call, std::tuple<Results...>& results) {
  return std::apply([&](Results&... each) { return std::tuple(taken_back(call, each)...); },
                    results);
}

// What the kernels of every signature have in common.
class UnboxedOp {
 public:
  explicit UnboxedOp(const c10::OperatorHandle& op)
      : op_(op),
        name_(op.schema().name()),
        always_launches_(is_computation(op, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) &&
                         !op.hasTag(at::Tag::nondeterministic_seeded)) {}

  std::string_view name() const { return name_; }

  // Once the operands have been admitted.
  [[gnu::flatten]] bool can_make(PlainCall& call) const {
    if (at::tracer::impl::is_dispatch_enabled() || !call.choose_engine()) return false;
    const Engine* engine = call.engine();
    return (!engine ||
            (always_launches_ && engine->takes_unboxed_calls() && has_kernel(*engine, op_))) &&
           call.reach_operands();
  }

  [[gnu::flatten]] std::exception_ptr make(
      PlainCall& call, c10::function_ref<void(c10::DispatchKeySet)> kernel) const {
    call.lend(Loan::Aliases::Bare);
    return call.run([&] {
      Engine* engine = call.engine();
      if (!engine) return kernel(c10::DispatchKeySet(c10::DispatchKey::CPU));
      engine->launch_unboxed([&] { kernel(c10::DispatchKeySet(engine->key())); });
    });
  }

  c10::BoxedKernel long_way() const {
    return name_ == "aten::copy_" ? c10::BoxedKernel::makeFromFunction<&bridge_copy>()
                                  : c10::BoxedKernel::makeFromFunction<&bridge>();
  }

  static c10::BoxedKernel after(std::exception_ptr refusal, c10::Device device) {
    struct Kernel final : c10::OperatorKernel {
      Kernel(std::exception_ptr refusal, c10::Device device) : refusal(refusal), device(device) {}
      void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) const {
        bridge_after_refusal(op, keys, stack, device, refusal);
      }
      const std::exception_ptr refusal;
      const c10::Device device;
    };
    return c10::BoxedKernel::makeFromFunctor(std::make_unique<Kernel>(refusal, device));
  }

 private:
  const c10::OperatorHandle op_;
  const std::string_view name_;
  const bool always_launches_;  // Otherwise the bridge places it, on a GPU engine.
};

template <typename Signature>
class Unboxed;

template <typename Result, typename... Parameters>
class Unboxed<Result(Parameters...)> {
 public:
  using Signature = Result(Parameters...);

  explicit Unboxed(const c10::OperatorHandle& op) : common_(op), op_(op.typed<Signature>()) {}

  Result operator()(c10::DispatchKeySet keys, Parameters... arguments) const {
    const auto boxed = [&](const c10::BoxedKernel& kernel) -> Result {
      return c10::impl::BoxedKernelWrapper<Signature>::call(kernel, op_, keys, arguments...);
    };
    PlainCall call(common_.name());
    if (!(admit(call, arguments) && ...) || !common_.can_make(call)) {
      return boxed(common_.long_way());
    }
    const audit::Span span(common_.name());
    std::remove_reference_t<Result> result{};
    const std::exception_ptr refusal = common_.make(call, [&](c10::DispatchKeySet native) {
      const auto redispatch = [&](auto&&... aliases) {
        if constexpr (std::is_reference_v<Result>) {
          op_.redispatch(native, aliases...);
        } else {
          result = op_.redispatch(native, aliases...);
        }
      };
      // Braces keep the order.
      std::apply(redispatch,
                 std::tuple<decltype(lent(call, arguments))...>{lent(call, arguments)...});
    });
    if (refusal) return boxed(UnboxedOp::after(refusal, call.device()));
    if constexpr (std::is_reference_v<Result>) {
      return written_one(arguments...);
    } else {
      return taken_back(call, result);
    }
  }

 private:
  const UnboxedOp common_;
  const c10::TypedOperatorHandle<Signature> op_;
};

bool is_structured_or_pointwise(const c10::OperatorHandle& op) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) ||
         op.hasTag(at::Tag::pointwise);
}

// The structured and pointwise ops, with every overload that has a CPU kernel.
std::vector<c10::OperatorHandle> find_candidates() {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> found;
  std::unordered_set<std::string_view> names;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) continue;
    found.push_back(*op);
    if (is_structured_or_pointwise(*op)) names.insert(op->schema().name());
  }
  std::erase_if(found, [&](const auto& op) { return !names.contains(op.schema().name()); });
  return found;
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
                            const std::vector<c10::OperatorHandle>& candidates) {
  const auto add = [](const c10::OperatorHandle& op) {
    if (op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1)) return;
    kernels_for("aten", c10::DispatchKey::PrivateUse1)
        .impl(c10::toString(op.operator_name()).c_str(), Unboxed<Signature>(op));
  };
  add(model);
  for (const c10::OperatorHandle& op : candidates) {
    if (have_one_signature(op.schema(), model.schema())) add(op);
  }
}

template <typename... Ops>
void register_with_their_like() {
  auto& dispatcher = c10::Dispatcher::singleton();
  const std::vector<c10::OperatorHandle> candidates = find_candidates();
  (register_with_its_like<typename Ops::schema>(
       dispatcher.findSchemaOrThrow(Ops::name, Ops::overload_name), candidates),
   ...);
}

}  // namespace

// These ops, and every candidate that has the signature of one of them.
void register_unboxed_ops() {
  using namespace at::_ops;
  register_with_their_like<
      relu, at::_ops::abs, mul_Tensor, add_Tensor, pow_Tensor_Scalar, gelu, clamp, softplus,
      where_self, addcmul, addmm, sum_dim_IntList, amax, argmax, cumsum, max_dim, topk, sort_stable,
      linalg_vector_norm, _softmax, tril, mse_loss, cat, index_select, gather, scatter_src,
      native_layer_norm, nll_loss_forward, max_pool2d_with_indices, relu_, zero_, fill__Scalar,
      mul__Tensor, add__Tensor, addcmul_, addmm_, masked_fill__Scalar, copy_, hardtanh_,
      index_Tensor, _index_put_impl_, _softmax_backward_data, abs_out, mul_out, add_out, cumsum_out,
      sum_IntList_out, tril_, clamp_, div_Tensor_mode, avg_pool2d, dot, trace, at::_ops::complex,
      count_nonzero_dim_IntList, at::_ops::equal, _local_scalar_dense, normal_, uniform_>();
}

}  // namespace unimem
