#include "bridge/unboxed.h"

#include "base/audit.h"
#include "base/torch_internals.h"
#include "bridge/arguments.h"
#include "bridge/bridge.h"
#include "bridge/placement.h"
#include "bridge/plain_call.h"
#include "bridge/sparse_call.h"
#include "engines/generator.h"

namespace unimem {
namespace {

using torch::jit::Stack;

// An argument that has a say in the call.
struct Operand {
  uint8_t position;
  Parameter::Kind kind;
  Written when;
};

// As at::tracer::impl::is_dispatch_enabled(), which makes two calls into torch.
bool is_tracing() {
  const c10::impl::LocalDispatchKeySet local = c10::impl::tls_local_dispatch_key_set();
  return (local.included_ - local.excluded_).has(c10::DispatchKey::Tracer);
}

template <typename T>
const T& as(const void* argument) {
  return *static_cast<const T*>(argument);
}

bool is_one_tensor(Operand operand) {
  return operand.kind == Parameter::Kind::Read || operand.kind == Parameter::Kind::Written;
}

[[gnu::noinline]] bool admit_other(PlainCall& call, Parameter::Kind kind, const void* argument,
                                   bool written) {
  if (kind == Parameter::Kind::Generator) {
    const auto& generator = as<std::optional<at::Generator>>(argument);
    return !generator || call.admit(*generator);
  }
  if (kind == Parameter::Kind::Device) {
    return call.admit(as<std::optional<c10::Device>>(argument).value_or(c10::kCPU));
  }
  if (kind == Parameter::Kind::Optional) {
    const auto& operand = as<std::optional<at::Tensor>>(argument);
    return !operand || call.admit(*operand, written);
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
  const void* lend(PlainCall& call, Parameter::Kind kind, const void* argument) {
    if (kind == Parameter::Kind::Generator) {
      const auto& generator = as<std::optional<at::Generator>>(argument);
      if (!generator || generator->device().is_cpu()) return argument;
      return &(generator_ = host_generator(*generator));
    }
    if (kind == Parameter::Kind::Device) {
      return &(device_ = call.engine() ? call.engine()->device() : c10::kCPU);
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
  std::optional<c10::Device> device_;
};

template <typename Call>
class UnboxedOp final : public UnboxedKernel {
 public:
  UnboxedOp(const c10::OperatorHandle& op, c10::DispatchKey on_cpu, const Signature& signature,
            Loan::Aliases aliases, const Detour* detour)
      : signature_(signature),
        on_cpu_(internals::kernel_for(op, on_cpu)),
        cpu_keys_(on_cpu),
        name_(op.schema().name()),
        aliases_(aliases),
        detour_(detour),
        training_(op.schema().argumentIndexWithName("training").value_or(0)),
        copies_(name_ == "aten::copy_"),
        always_launches_(!op.hasTag(at::Tag::nondeterministic_seeded)),
        op_(op) {
    for (uint8_t i = 0; i < signature.parameters.size(); ++i) {
      const Parameter::Kind kind = signature.parameters[i]->kind;
      if (kind == Parameter::Kind::PassedAsItIs) continue;
      operands_.push_back({i, kind, when_written(op.schema(), i)});
      has_others_ |= !is_one_tensor(operands_.back());
    }
  }

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) const {
    (detour_ ? detour_->kernel : copies_ ? bridge_copy : bridge)(op, keys, stack);
  }

  void call(c10::DispatchKeySet keys, void* const* arguments, void* results) const override {
    if (!(detour_ && detour_->is_taken()) && try_plain_call(keys, arguments, results)) return;
    call_boxed(arguments, results, [&](Stack& stack) { (*this)(op_, keys, &stack); });
  }

 private:
  [[gnu::flatten, gnu::hot]] bool try_plain_call(c10::DispatchKeySet keys, void* const* arguments,
                                                 void* results) const {
    Call call(name_);
    for (const Operand operand : operands_) {
      const void* argument = arguments[operand.position];
      const bool written = operand.when == Written::Always;
      if (!is_one_tensor(operand)) [[unlikely]] {
        const bool trained = operand.when == Written::InTraining && as<bool>(arguments[training_]);
        if (!admit_other(call, operand.kind, argument, written || trained)) return false;
      } else if (!call.admit(as<at::Tensor>(argument), written)) [[unlikely]] {
        if (!admit_from_host(call, as<at::Tensor>(argument), written)) return false;
      }
    }
    if (is_tracing() || !call.choose_engine()) [[unlikely]]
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
      const at::Tensor* alias = has_others_ ? nullptr : call.aliases_if_so_many(operands_.size());
      if (!alias) return lend_each_and_call(call, *kernel, lent, results);
      for (const Operand operand : operands_) {
        lent[operand.position] = const_cast<at::Tensor*>(alias++);
      }
      call_on(engine, *kernel, lent, results);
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

  // Any op may read a CPU scalar. Only the bridge tells an audit of a copy between devices.
  [[gnu::noinline]] bool admit_from_host(PlainCall& call, const at::Tensor& operand,
                                         bool written) const {
    return is_dense(operand) && !operand.is_nested() &&
           (copies_ ? !audit::is_observed() : !written && operand.dim() == 0) &&
           call.admit_from_host(operand);
  }

  [[gnu::flatten, gnu::noinline]] void lend_each_and_call(Call& call,
                                                          const c10::KernelFunction& kernel,
                                                          void** arguments, void* results) const {
    OtherAliases others;
    for (const Operand operand : operands_) {
      void*& argument = arguments[operand.position];
      if (is_one_tensor(operand)) {
        argument = const_cast<at::Tensor*>(&call.alias_of(as<at::Tensor>(argument)));
      } else {
        argument = const_cast<void*>(others.lend(call, operand.kind, argument));
      }
    }
    call_on(call.engine(), kernel, arguments, results);
  }

  void call_on(Engine* engine, const c10::KernelFunction& kernel, void* const* arguments,
               void* results) const {
    if (!engine) [[likely]]
      return call_kernel(kernel, cpu_keys_, arguments, results);
    engine->launch_unboxed(
        [&] { call_kernel(kernel, c10::DispatchKeySet(engine->key()), arguments, results); });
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
  const c10::DispatchKeySet cpu_keys_;
  const std::string_view name_;
  const Loan::Aliases aliases_;
  const Detour* const detour_;
  const uint8_t training_;  // The position of that argument, if the op has it.
  bool has_others_ = false;
  const bool copies_;
  const bool always_launches_;  // Otherwise the bridge places it, on a GPU engine.
  c10::SmallVector<Operand, Signature::kMostParameters> operands_;
  const c10::OperatorHandle op_;
};

template <typename Call, typename... Arguments>
c10::KernelFunction kernel_of(const Arguments&... arguments) {
  return c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<UnboxedOp<Call>>(arguments...));
}

}  // namespace

c10::KernelFunction unboxed_kernel(const c10::OperatorHandle& op, c10::DispatchKey on_cpu,
                                   const Signature& signature, Loan::Aliases aliases,
                                   const Detour* detour) {
  c10::KernelFunction kernel =
      on_cpu == c10::DispatchKey::CPU
          ? kernel_of<PlainCall>(op, on_cpu, signature, aliases, detour)
          : kernel_of<SparseCall>(op, on_cpu, signature, Loan::Aliases::Whole, detour);
  void* entry = signature.entry();
  internals::set_unboxed_functions(kernel, signature.call_with_symints
                                               ? internals::UnboxedFunctions{nullptr, entry}
                                               : internals::UnboxedFunctions{entry, nullptr});
  return kernel;
}

}  // namespace unimem
