#include "bridge/launch.h"

#include "base/audit.h"
#include "bridge/arguments.h"
#include "bridge/placement.h"
#include "engines/generator.h"
#include "engines/native_results.h"
#include "engines/queue.h"
#include "tensor/loan.h"

namespace unimem {
namespace {

using torch::jit::Stack;

// A CPU operand is read in place like any other.
at::Tensor as_unimem(const at::Tensor& operand, c10::Device device) {
  at::Tensor alias = shared_alias(operand, device);
  mirror_requires_grad(operand, alias);
  return alias;
}

Stack native_arguments(Loan& loan, const c10::FunctionSchema& schema, Arguments arguments,
                       c10::Device device) {
  Stack stack(arguments.begin(), arguments.end());
  for (size_t i = 0; i < stack.size(); ++i) {
    c10::IValue& argument = stack[i];
    if (may_hold_tensors(argument)) {
      const bool written = is_written(schema, arguments, i);
      change_tensors(argument, [&](at::Tensor operand) {
        if (on_unimem(operand)) return loan.lend(std::move(operand), written);
        if (is_passed_as_it_is(schema.arguments()[i], operand)) return operand;
        return loan.lend(as_unimem(operand, device), written);
      });
    } else if (argument.isDevice()) {
      if (argument.toDevice().type() == kUnimem) argument = loan.engine()->device();
    } else if (argument.isGenerator()) {
      const at::Generator generator = argument.toGenerator();
      if (generator.defined() && generator.device().type() == kUnimem) {
        argument = native_generator(*loan.engine(), generator);
      }
    }
  }
  return stack;
}

// Whether the cpu engine can start afresh after the engine's kernel threw: it then computes what
// the engine lacks, or raises the CPU's error. It must not meet values that the kernel changed.
bool may_run_again(const c10::OperatorHandle& op, Arguments arguments, const c10::Error& error) {
  const c10::FunctionSchema& schema = op.schema();
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
      dynamic_cast<const c10::AcceleratorError*>(&error) ||
      !(op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || has_composite_kernel(op))) {
    return false;
  }
  std::vector<const void*> read, overwritten;
  bool updates = false, updates_a_list = false, has_cpu_operand = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool written = is_written(schema, arguments, i), out = schema.arguments()[i].is_out();
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      has_cpu_operand |= operand.is_cpu() && !operand.unsafeGetTensorImpl()->is_wrapped_number();
      updates |= written && !out;
      updates_a_list |= written && arguments[i].isList();
      if (const void* data = operand.storage().data()) (out ? overwritten : read).push_back(data);
    });
  }
  for (const void* data : overwritten) updates |= std::count(read.begin(), read.end(), data) > 0;
  if (term_for(schema) != Loan::Term::TorchKernel) return !schema.is_mutable();
  // torch's kernels look at dtypes and devices, and size their outputs, before they write. In a
  // list they do so for one tensor after another.
  const bool before_any_write = dynamic_cast<const c10::NotImplementedError*>(&error) ||
                                dynamic_cast<const CannotGrow*>(&error) || has_cpu_operand;
  return !updates_a_list && (!updates || before_any_write);
}

// Returns why the cpu engine has to take over, or nothing once the results are on the stack.
std::string launch(Engine& engine, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   Stack& stack, c10::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  const Arguments arguments = torch::jit::last(stack, schema.arguments().size());
  Loan loan(&engine, term_for(schema));
  Stack native = native_arguments(loan, schema, arguments, device);
  try {
    const queue::Launch queueing(engine);
    const NativeResults results(&engine, device);
    engine.launch(op, keys_on(keys, engine.device().type()), &native);
  } catch (...) {
    native.clear();
    loan.finish(Loan::Outcome::Threw);
    return reason_after_refusal(op, arguments, std::current_exception());
  }
  loan.finish(Loan::Outcome::Returned);
  torch::jit::drop(stack, arguments.size());
  for (c10::IValue& value : native) {
    change_tensors(value,
                   [&](at::Tensor result) { return loan.take_back(std::move(result), device); });
    stack.push_back(std::move(value));
  }
  audit::note_launch();
  return {};
}

}  // namespace

std::string reason_after_refusal(const c10::OperatorHandle& op, Arguments arguments,
                                 std::exception_ptr refusal) {
  try {
    std::rethrow_exception(refusal);
  } catch (const c10::Error& error) {
    queue::fence();  // If the cause is a lost engine, this says so.
    if (!may_run_again(op, arguments, error)) throw;
    const std::string& message = error.msg();
    return "the engine's kernel refused: " +
           message.substr(0, std::min<size_t>(message.find('\n'), 100));
  }
}

bool try_launch(Engine& engine, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                Stack* stack, c10::Device device) {
  if (!touches_bytes(op, keys)) return false;
  const c10::FunctionSchema& schema = op.schema();
  std::string reason =
      reason_to_stay(engine, op, keys, torch::jit::last(*stack, schema.arguments().size()));
  if (reason.empty()) reason = launch(engine, op, keys, *stack, device);
  if (!reason.empty()) audit::note_fallback(schema.name(), reason);
  return reason.empty();
}

}  // namespace unimem
