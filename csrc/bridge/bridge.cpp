#include "bridge/bridge.h"

#include <ATen/TracerMode.h>

#include "base/audit.h"
#include "base/flags.h"
#include "bridge/arguments.h"
#include "bridge/boxed.h"
#include "bridge/launch.h"
#include "bridge/placement.h"
#include "engines/generator.h"
#include "engines/queue.h"
#include "move/shared_writes.h"
#include "pool/allocators.h"
#include "storage/shared_memory.h"
#include "tensor/alias.h"
#include "tensor/loan.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

using torch::jit::Stack;

struct Placement {
  // Where results go: the `device` argument, else the first unimem operand's device.
  c10::Device device = c10::kCPU;
  bool mixed = false;  // Some operand is elsewhere.
};

[[gnu::flatten]] Placement place(const c10::FunctionSchema& schema, Arguments arguments) {
  std::optional<c10::Device> requested, first;
  bool mixed = false;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) requested = argument.toDevice();
    if (!may_hold_tensors(argument)) continue;
    visit_tensors(argument, [&](const at::Tensor& operand) {
      if (on_unimem(operand)) {
        warn_of_host_write(schema.name(), operand);
        if (!first) first = operand.device();
        mixed |= operand.device() != *first;
      } else {
        mixed |= !operand.unsafeGetTensorImpl()->is_wrapped_number();
      }
    });
  }
  if (!requested) return {first.value_or(c10::kCPU), mixed && first};
  return {requested->type() == kUnimem ? resolve_device(requested->index()) : *requested, false};
}

// A proxy hides from torch's overlap checks that a CPU operand shares its bytes. An alias does
// not. See Note [Mapped memory keeps its deleter].
bool needs_lending(const at::Tensor& operand) {
  return on_unimem(operand) || (operand.is_cpu() && is_dense(operand) && operand.has_storage() &&
                                behind_file_proxy(operand.storage().data_ptr()));
}

void lend_arguments(const c10::OperatorHandle& op, c10::IValue* arguments, size_t count,
                    Loan& loan) {
  for (size_t i = 0; i < count; ++i) {
    c10::IValue& argument = arguments[i];
    if (may_hold_tensors(argument)) {
      const bool written = is_written(op.schema(), Arguments(arguments, count), i);
      change_tensors(argument, [&](at::Tensor operand) {
        return needs_lending(operand) ? loan.lend(std::move(operand), written) : operand;
      });
    } else if (argument.isDevice()) {
      if (argument.toDevice().type() == kUnimem) argument = c10::Device(c10::kCPU);
    } else if (argument.isStorage()) {
      const c10::Storage storage = argument.toStorage();
      if (storage.device_type() == kUnimem) argument = loan.lend(storage);
    } else if (argument.isGenerator()) {
      const at::Generator generator = argument.toGenerator();
      if (generator.defined() && generator.device().type() == kUnimem) {
        argument = host_generator(generator);
      }
    } else if (drawing_engine() && op.schema().arguments()[i].name() == "generator") {
      argument = host_generator(default_generator(-1));
    }
  }
}

void run_on_cpu(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack,
                c10::Device device) {
  const c10::FunctionSchema& schema = op.schema();
  const size_t base = stack->size() - schema.arguments().size();
  const c10::IValue* first = base < stack->size() ? &(*stack)[base] : nullptr;
  const bool gives_the_host_bytes = first && first->isTensor() && !on_unimem(first->toTensor());
  if (touches_bytes(op, keys) || gives_the_host_bytes) queue::fence();
  audit::note_cpu_op();
  Loan loan(/*engine=*/nullptr, term_for(schema));
  lend_arguments(op, stack->data() + base, stack->size() - base, loan);
  try {
    const ResultScope results(device);
    const HostAutocast autocast;
    op.redispatchBoxed(keys_on(keys, c10::kCPU), stack);
  } catch (...) {
    stack->resize(std::min(base, stack->size()));
    loan.finish(Loan::Outcome::Threw);
    refuse_kernel_of_another_engine(op);
    throw;
  }
  loan.finish(Loan::Outcome::Returned);
  for (size_t i = base; i < stack->size(); ++i) {
    const c10::Device target = is_operand(schema.returns()[i - base]) ? c10::kCPU : device;
    change_tensors((*stack)[i],
                   [&](at::Tensor result) { return loan.take_back(std::move(result), target); });
  }
}

Arguments arguments_of(const c10::OperatorHandle& op, const Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

enum class Engines { Any, Cpu };

void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack, c10::Device device,
         Engines engines = Engines::Any) {
  prepare_writes(op, arguments_of(op, *stack));
  Engine* engine = engines == Engines::Any ? queue::active_engine(device.index()) : nullptr;
  if (engine && !device.is_cpu() && try_launch(*engine, op, keys, stack, device)) return;
  run_on_cpu(op, keys, stack, device);
}

}  // namespace

void bridge(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const Arguments arguments = arguments_of(op, *stack);
  // The tracer records what the op calls, if not the op itself. It must see our tensors there.
  if (at::tracer::impl::is_dispatch_enabled() &&
      op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd) &&
      keys.highestPriorityTypeId() == c10::DispatchKey::PrivateUse1) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
  }
  const audit::Span span(schema.name());
  if (try_plain_call(op, keys, *stack)) return;
  const Placement placement = place(schema, arguments);
  if (flags::strict_devices)
    refuse_other_generators_and_storages(schema, arguments, placement.device);
  if (!placement.mixed) return run(op, keys, stack, placement.device);

  const auto needs_gradient = check_mixed_devices(schema, arguments, placement.device);
  run(op, keys, stack, placement.device);
  if (!needs_gradient) return;
  for (const c10::IValue& value : torch::jit::last(*stack, schema.returns().size())) {
    visit_tensors(value, [&](const at::Tensor& result) {
      if (is_differentiable(result)) refuse_cpu_gradient(schema, *needs_gradient);
    });
  }
}

void bridge_to_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const audit::Span span(op.schema().name());
  run(op, keys, stack, c10::kCPU, Engines::Cpu);
}

void bridge_copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Arguments arguments = arguments_of(op, *stack);
  const audit::Span span(op.schema().name());
  const at::Tensor& self = arguments[0].toTensor();
  const c10::Device device = place(op.schema(), arguments).device;
  const std::string_view reason = audit::CopyReason::current();
  if (!arguments[1].isTensor()) {
    if (self.device() != device) {
      audit::note_copy(reason.empty() ? "_to_copy between devices" : reason, payload_bytes(self));
    }
  } else if (const at::Tensor& source = arguments[1].toTensor(); self.device() != source.device()) {
    const size_t nbytes = payload_bytes(is_dense(self) ? self : source);
    if (!reason.empty()) {
      audit::note_copy(reason, nbytes);
    } else if (!source.is_cpu() || source.dim() > 0) {  // `u[i] = 1` arrives as a 0-dim source.
      audit::note_copy("copy_ between devices", nbytes);
    }
    // The host copies unless that would be a wait which the stock device does not make.
    const bool queued =
        source.is_cpu() ? arguments[2].toBool() || source.dim() == 0 : on_unimem(source);
    if (queued && on_unimem(self)) return run(op, keys, stack, device);
  } else {
    return run(op, keys, stack, device);
  }
  run(op, keys, stack, device, Engines::Cpu);
}

[[gnu::noinline]] void bridge_after_refusal(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                                            Stack* stack, c10::Device device,
                                            std::exception_ptr refusal) {
  const std::string reason = reason_after_refusal(op, arguments_of(op, *stack), refusal);
  audit::note_fallback(op.schema().name(), reason);
  run_on_cpu(op, keys, stack, device);
}

}  // namespace unimem
