// Unboxed kernels for aten's ops, since on small tensors boxing would cost as much as the op. They
// make a plain call, and hand any other call to the bridge.
#include <ATen/TracerMode.h>

#include "base/audit.h"
#include "base/library.h"
#include "base/torch_internals.h"
#include "bridge/arguments.h"
#include "bridge/bridge.h"
#include "bridge/placement.h"
#include "bridge/plain_call.h"
#include "bridge/signature.h"
#include "engines/generator.h"

namespace unimem {
namespace {

using torch::jit::Stack;

// An argument that has a say in the call.
struct Operand {
  uint8_t position;
  Parameter::Kind kind;
};

template <typename T>
const T& as(const void* argument) {
  return *static_cast<const T*>(argument);
}

bool is_one_tensor(Operand operand) {
  return operand.kind == Parameter::Kind::Read || operand.kind == Parameter::Kind::Written;
}

[[gnu::noinline]] bool admit_cpu_scalar(PlainCall& call, const at::Tensor& operand) {
  return is_dense(operand) && !operand.is_nested() && operand.dim() == 0 &&
         call.admit_from_host(operand);
}

[[gnu::noinline]] bool admit_other(PlainCall& call, Parameter::Kind kind, const void* argument) {
  if (kind == Parameter::Kind::Generator) {
    const auto& generator = as<std::optional<at::Generator>>(argument);
    return !generator || call.admit(*generator);
  }
  if (kind == Parameter::Kind::Optional) {
    const auto& operand = as<std::optional<at::Tensor>>(argument);
    return !operand || call.admit(*operand, /*written=*/false);
  }
  if (kind == Parameter::Kind::List) {
    const auto& list = as<at::ITensorListRef>(argument);
    return !list.empty() && std::all_of(list.begin(), list.end(), [&](const at::Tensor& operand) {
      return on_unimem(operand) && call.admit(operand, /*written=*/false, /*apart=*/true);
    });
  }
  for (const auto& element : as<Indices>(argument)) {
    const c10::IValue& index = element.get();  // The list's own, where any other access copies.
    if (index.isTensor() && !call.admit(index.toTensor(), /*written=*/false) &&
        !call.admit_from_host(index.toTensor()))
      return false;
  }
  return true;
}

// Holds the lent arguments that are not just a tensor. No op has two lists of a kind.
class OtherAliases {
 public:
  [[gnu::noinline]] OtherAliases() {}
  [[gnu::noinline]] ~OtherAliases() {}

  [[gnu::noinline]] const void* lend(PlainCall& call, Parameter::Kind kind, const void* argument) {
    if (kind == Parameter::Kind::Generator) {
      const auto& generator = as<std::optional<at::Generator>>(argument);
      if (!generator || generator->device().is_cpu()) return argument;
      return &(generator_ = host_generator(*generator));
    }
    if (kind == Parameter::Kind::Optional) {
      const auto& operand = as<std::optional<at::Tensor>>(argument);
      return operand ? &optionals_.emplace_back(call.alias_of(*operand)) : argument;
    }
    if (kind == Parameter::Kind::List) {
      const auto& list = as<at::ITensorListRef>(argument);
      const at::Tensor* last = nullptr;
      for (const at::Tensor& operand : list) last = &call.alias_of(operand);
      return &list_.emplace(at::TensorList(last + 1 - list.size(), list.size()));
    }
    indices_.emplace().reserve(as<Indices>(argument).size());
    for (const std::optional<at::Tensor>& index : as<Indices>(argument)) {
      indices_->push_back(index ? std::optional(call.alias_of(*index)) : std::nullopt);
    }
    return &*indices_;
  }

 private:
  c10::SmallVector<std::optional<at::Tensor>, Signature::kMostParameters> optionals_;
  std::optional<at::ITensorListRef> list_;
  std::optional<Indices> indices_;
  std::optional<at::Generator> generator_;
};

class UnboxedOp final : public UnboxedKernel {
 public:
  UnboxedOp(const c10::OperatorHandle& op, const Signature& signature, Loan::Aliases aliases)
      : signature_(signature),
        on_cpu_(internals::kernel_for(op, c10::DispatchKey::CPU)),
        name_(op.schema().name()),
        aliases_(aliases),
        copies_(name_ == "aten::copy_"),
        always_launches_(is_computation(op, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) &&
                         !op.hasTag(at::Tag::nondeterministic_seeded)),
        op_(op) {
    for (uint8_t i = 0; i < signature.parameters.size(); ++i) {
      const Parameter::Kind kind = signature.parameters[i]->kind;
      if (kind != Parameter::Kind::PassedAsItIs) operands_.push_back({i, kind});
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    (copies_ ? bridge_copy : bridge)(op, keys, stack);
  }

  void call(c10::DispatchKeySet keys, void* const* arguments, void* results) const override {
    if (try_plain_call(keys, arguments, results)) return;
    call_boxed(arguments, results, [&](Stack& stack) { (*this)(op_, keys, &stack); });
  }

 private:
  [[gnu::flatten, gnu::hot]] bool try_plain_call(c10::DispatchKeySet keys, void* const* arguments,
                                                 void* results) const {
    PlainCall call(name_);
    for (const Operand operand : operands_) {
      const void* argument = arguments[operand.position];
      const bool written = operand.kind == Parameter::Kind::Written;
      if (!is_one_tensor(operand)) [[unlikely]] {
        if (!admit_other(call, operand.kind, argument)) return false;
      } else if (!call.admit(as<at::Tensor>(argument), written)) [[unlikely]] {
        if (written || copies_ || !admit_cpu_scalar(call, as<at::Tensor>(argument))) return false;
      }
    }
    if (at::tracer::impl::is_dispatch_enabled() || !call.choose_engine()) [[unlikely]]
      return false;
    Engine* engine = call.engine();
    const c10::KernelFunction* kernel = C10_UNLIKELY(engine) ? kernel_on(*engine) : &on_cpu_;
    if (!kernel || !call.reach_operands()) [[unlikely]]
      return false;

    const audit::Span span(name_);
    call.lend(aliases_);
    const std::exception_ptr refusal = call.run([&] {
      void* lent[Signature::kMostParameters];
      for (size_t i = 0; i < signature_.parameters.size(); ++i) lent[i] = arguments[i];
      std::optional<OtherAliases> others;
      for (const Operand operand : operands_) {
        void*& argument = lent[operand.position];
        if (is_one_tensor(operand)) [[likely]] {
          argument = const_cast<at::Tensor*>(&call.alias_of(as<at::Tensor>(argument)));
        } else {
          if (!others) others.emplace();
          argument = const_cast<void*>(others->lend(call, operand.kind, argument));
        }
      }
      if (!engine) [[likely]]
        return call_kernel(*kernel, c10::DispatchKeySet(c10::DispatchKey::CPU), lent, results);
      engine->launch_unboxed(
          [&] { call_kernel(*kernel, c10::DispatchKeySet(engine->key()), lent, results); });
    });
    if (refusal) [[unlikely]] {
      call_boxed(arguments, results, [&](Stack& stack) {
        bridge_after_refusal(op_, keys, &stack, call.device(), refusal);
      });
      return true;
    }
    for (at::Tensor& result :
         std::span(static_cast<at::Tensor*>(results), signature_.new_tensors)) {
      result = call.take_back(std::move(result));
    }
    return true;
  }

  void call_kernel(const c10::KernelFunction& kernel, c10::DispatchKeySet keys,
                   void* const* arguments, void* results) const {
    const auto [with_ints, with_symints] = internals::unboxed_functions_of(kernel);
    const bool symbolic = with_symints && signature_.call_with_symints;
    if (!symbolic && !with_ints) [[unlikely]] {  // As for a kernel in Python.
      return call_boxed(arguments, results,
                        [&](Stack& stack) { kernel.callBoxed(op_, keys, &stack); });
    }
    (symbolic ? signature_.call_with_symints : signature_.call_with_ints)(
        symbolic ? with_symints : with_ints, internals::functor_of(kernel), keys, arguments,
        results);
  }

  [[gnu::noinline]] const c10::KernelFunction* kernel_on(const Engine& engine) const {
    const bool launches =
        always_launches_ && engine.takes_unboxed_calls() && has_kernel(engine, op_);
    return launches ? &internals::kernel_for(op_, engine.key()) : nullptr;
  }

  [[gnu::noinline]] void call_boxed(void* const* arguments, void* results,
                                    c10::function_ref<void(Stack&)> kernel) const {
    Stack stack;
    stack.reserve(signature_.parameters.size());
    for (const Parameter* parameter : signature_.parameters) parameter->push(stack, *arguments++);
    kernel(stack);
    signature_.pop(stack, results);
  }

  const Signature& signature_;
  const c10::KernelFunction& on_cpu_;
  const std::string_view name_;
  const Loan::Aliases aliases_;
  const bool copies_;           // One between devices is counted.
  const bool always_launches_;  // Otherwise the bridge places it, on a GPU engine.
  c10::SmallVector<Operand, Signature::kMostParameters> operands_;
  const c10::OperatorHandle op_;
};

// Whether a plain call of the op needs no more than its signature tells.
bool may_be_unboxed(const c10::OperatorHandle& op) {
  return touches_bytes(op, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) &&
         !only_swaps_bytes(op) && !may_write_unsaid(op.schema());
}

// An op can do with bare aliases if it ignores requires_grad, and returns only numbers, new tensors
// or operands that it writes. torch's structured and pointwise ops, and their other overloads, are
// all like that.
std::unordered_set<std::string_view> ops_for_bare_aliases(
    const std::vector<c10::OperatorHandle>& ops) {
  std::unordered_set<std::string_view> names = {"aten::_index_put_impl_",
                                                "aten::_local_scalar_dense",
                                                "aten::complex",
                                                "aten::copy_",
                                                "aten::count_nonzero",
                                                "aten::dot",
                                                "aten::equal",
                                                "aten::fill_",
                                                "aten::hardtanh_",
                                                "aten::index_select",
                                                "aten::masked_fill_",
                                                "aten::native_layer_norm",
                                                "aten::normal_",
                                                "aten::trace",
                                                "aten::uniform_",
                                                "aten::zero_"};
  for (const c10::OperatorHandle& op : ops) {
    if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) ||
        op.hasTag(at::Tag::pointwise)) {
      names.insert(op.schema().name());
    }
  }
  return names;
}

// Those with a CPU kernel, and a few composites that are run whole on the engine.
std::vector<c10::OperatorHandle> ops_that_compute() {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> ops;
  for (const char* name : {"aten::abs", "aten::complex", "aten::conj_physical_", "aten::copy_"}) {
    ops.push_back(dispatcher.findSchemaOrThrow(name, ""));
  }
  ops.push_back(dispatcher.findSchemaOrThrow("aten::mode", "values"));
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) ops.push_back(*op);
  }
  return ops;
}

void register_unboxed(const c10::OperatorHandle& op, const Signature& signature,
                      Loan::Aliases aliases) {
  auto kernel = c10::KernelFunction::makeFromBoxedFunctor(
      std::make_unique<UnboxedOp>(op, signature, aliases));
  void* entry = signature.entry();
  internals::set_unboxed_functions(kernel, signature.call_with_symints
                                               ? internals::UnboxedFunctions{nullptr, entry}
                                               : internals::UnboxedFunctions{entry, nullptr});
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>();
  registrations.push_back(c10::Dispatcher::singleton().registerImpl(
      op.operator_name(), c10::DispatchKey::PrivateUse1, std::move(kernel),
      signature.for_the_dispatcher(), /*inferred_function_schema=*/nullptr,
      c10::str("registered at ", kLibraryFile, " with a signature")));
}

}  // namespace

void register_unboxed_ops() {
  const Signatures signatures;
  const std::vector<c10::OperatorHandle> ops = ops_that_compute();
  const std::unordered_set<std::string_view> bare = ops_for_bare_aliases(ops);
  for (const c10::OperatorHandle& op : ops) {
    if (op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) || !may_be_unboxed(op)) continue;
    const Signature* signature = signatures.find(op.schema());
    if (!signature) continue;
    try {
      register_unboxed(
          op, *signature,
          bare.contains(op.schema().name()) ? Loan::Aliases::Bare : Loan::Aliases::Whole);
    } catch (const c10::Error&) {
      // One spelling can stand for two C++ types, as Tensor[] does. The dispatcher refuses the
      // wrong one, and the op stays with the bridge.
    }
  }
}

}  // namespace unimem
