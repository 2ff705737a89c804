#include "bridge/boxed.h"

#include "bridge/arguments.h"
#include "bridge/bridge.h"
#include "bridge/placement.h"
#include "bridge/plain_call.h"

namespace unimem {
namespace {

using torch::jit::Stack;

bool admit_all(PlainCall& call, const c10::FunctionSchema& schema, Arguments arguments) {
  bool plain = true;
  for (size_t i = 0; plain && i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    if (may_hold_tensors(argument)) {
      const bool written = is_written(schema, arguments, i);
      visit_tensors(argument, [&](const at::Tensor& operand) {
        plain = plain && call.admit(operand, written);
      });
    }
  }
  return plain;
}

bool suits_the_engine(const PlainCall& call, const c10::OperatorHandle& op,
                      c10::DispatchKeySet keys, Arguments arguments) {
  if ((call.writes() && only_swaps_bytes(op)) || !touches_bytes(op, keys)) return false;
  return !call.engine() || (has_kernel(*call.engine(), op) && !must_draw_on_the_cpu(op, arguments));
}

void push_lent(PlainCall& call, const c10::IValue& argument, Stack& native) {
  if (argument.isTensor()) {
    native.emplace_back(call.alias_of(argument.toTensor()));
  } else if (c10::IValue& copy = native.emplace_back(argument); copy.isList()) {
    change_tensors(copy, [&](const at::Tensor& operand) { return call.alias_of(operand); });
  }
}

// Spares each op the allocation of its kernel's stack.
class ReusedStack {
 public:
  ReusedStack() : home_(of_this_thread()), stack_(std::move(home_)) {}
  ~ReusedStack() {
    stack_.clear();
    home_ = std::move(stack_);
  }
  Stack& operator*() { return stack_; }

 private:
  static Stack& of_this_thread() {
    thread_local Stack empty;
    return empty;
  }

  Stack& home_;
  Stack stack_;
};

}  // namespace

[[gnu::flatten, gnu::hot]] bool try_plain_call(const c10::OperatorHandle& op,
                                               c10::DispatchKeySet keys, Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  if (keys.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1 ||
      term_for(schema) != Loan::Term::TorchKernel) {
    return false;
  }
  const Arguments arguments = torch::jit::last(stack, schema.arguments().size());
  const auto rules_it_out = [](const c10::IValue& argument) {
    return argument.isDevice() || argument.isStorage() || argument.isGenerator();
  };
  if (std::ranges::any_of(arguments, rules_it_out)) return false;
  ReusedStack reused;
  Stack& native = *reused;
  std::exception_ptr refusal;
  c10::Device device = c10::kCPU;
  {  // The loan ends before the stack lets go of the operands.
    PlainCall call(schema.name());
    if (!admit_all(call, schema, arguments) || !call.choose_engine() ||
        !suits_the_engine(call, op, keys, arguments) || !call.reach_operands()) {
      return false;
    }
    device = call.device();
    call.lend(Loan::Aliases::Whole);
    for (const c10::IValue& argument : arguments) push_lent(call, argument, native);
    refusal = call.run([&] {
      try {
        Engine* engine = call.engine();
        if (!engine) return op.redispatchBoxed(keys_on(keys, c10::kCPU), &native);
        engine->launch(op, keys_on(keys, engine->device().type()), &native);
      } catch (...) {
        native.clear();  // The loan would take the aliases in it for kept ones.
        throw;
      }
    });
    for (c10::IValue& value : native) {
      change_tensors(value, [&](at::Tensor result) { return call.take_back(std::move(result)); });
    }
  }
  if (refusal) return bridge_after_refusal(op, keys, &stack, device, refusal), true;
  for (size_t left = arguments.size(); left > 0; --left) stack.pop_back();
  for (c10::IValue& value : native) stack.push_back(std::move(value));
  return true;
}

}  // namespace unimem
