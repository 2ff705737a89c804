#include "bridge/offload.h"

#include "base/audit.h"
#include "bridge/host_autocast.h"
#include "bridge/offload_policy.h"
#include "bridge/values.h"
#include "bridge/writes.h"
#include "pool/allocators.h"
#include "tensor/alias.h"
#include "tensor/engine_loan.h"

namespace unimem {
namespace {

using torch::jit::Stack;

constexpr auto kAllocateThenOut = c10::DispatchKey::CompositeExplicitAutogradNonFunctional;

// A CPU operand is read in place like any other. Only a Python number goes to the kernel as it is.
Stack with_operands_on(Arguments arguments, c10::Device device) {
  Stack stack(arguments.begin(), arguments.end());
  for (c10::IValue& argument : stack) {
    change_tensors(argument, [&](at::Tensor operand) {
      if (on_unimem(operand) || operand.unsafeGetTensorImpl()->is_wrapped_number()) return operand;
      at::Tensor alias = shared_alias(operand, device);
      mirror_requires_grad(operand, alias);
      return alias;
    });
  }
  return stack;
}

// The engine's kernel threw. Kernels check before they write, so the cpu engine can start afresh,
// and either computes what the engine lacks or raises the CPU's error. No later error is one of
// these: the op may have run by then.
struct Refused {
  c10::Error error;
  std::exception_ptr thrown;
};

// Empty if an output was too small and has been grown for another try.
std::optional<Stack> launch(Engine& engine, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            const Stack& arguments, c10::Device device) {
  EngineLoan loan(engine, EngineLoan::Term::OneOp);
  Stack stack = arguments;
  try {
    for (size_t i = 0; i < stack.size(); ++i) {
      change_tensors(stack[i], [&](const at::Tensor& operand) {
        return on_unimem(operand) ? loan.lend(operand, is_written(op.schema(), arguments, i))
                                  : operand;
      });
    }
    const HostAutocast autocast;
    engine.launch(op, keys_on(keys, engine.device().type()), &stack);
  } catch (const c10::Error& error) {
    loan.commit();
    const auto* need = dynamic_cast<const NeedsRoom*>(&error);
    if (need && loan.make_room(*need)) return std::nullopt;
    throw Refused{error, std::current_exception()};
  } catch (...) {
    loan.commit();
    throw;
  }
  loan.commit();
  loan.settle();
  for (c10::IValue& value : stack) {
    change_tensors(value, [&](const at::Tensor& result) { return loan.adopt(result, device); });
  }
  audit::note_launch();
  return stack;
}

Stack run(Engine& engine, const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack stack,
          c10::Device device) {
  if (!op.schema().is_mutable() && op.hasKernelForDispatchKey(kAllocateThenOut)) {
    // torch's own kernel for this sizes the results in our pool and calls the out= form, which
    // comes back to the bridge.
    op.callBoxedForDispatchKey(kAllocateThenOut, stack);
    return stack;
  }
  for (;;) {
    if (auto results = launch(engine, op, keys, stack, device)) return std::move(*results);
  }
}

bool writes_a_list(const c10::FunctionSchema& schema, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isList() && is_written(schema, arguments, i)) return true;
  }
  return false;
}

}  // namespace

bool try_offload(Engine& engine, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 Stack* stack, c10::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  const Arguments arguments = torch::jit::last(*stack, schema.arguments().size());
  if (!is_computation(op, arguments)) return false;
  std::string reason = reason_to_stay(engine, op, arguments);
  if (reason.empty()) {
    prepare_writes(op, arguments);
    try {
      Stack results = run(engine, op, keys, with_operands_on(arguments, device), device);
      torch::jit::drop(*stack, arguments.size());
      std::move(results.begin(), results.end(), std::back_inserter(*stack));
      return true;
    } catch (const Refused& refused) {
      // A list may be half written.
      if (writes_a_list(schema, arguments)) std::rethrow_exception(refused.thrown);
      const std::string& message = refused.error.msg();
      reason = "the engine's kernel refused: " +
               message.substr(0, std::min<size_t>(message.find('\n'), 100));
    }
  }
  audit::note_fallback(schema.name(), reason);
  return false;
}

}  // namespace unimem
