#include "bridge/bridge.h"

#include <ATen/Context.h>
#include <ATen/TracerMode.h>
#include <ATen/ops/_local_scalar_dense_native.h>

#include "base/audit.h"
#include "base/flags.h"
#include "base/pending.h"
#include "bridge/arguments.h"
#include "bridge/call.h"
#include "bridge/chunks.h"
#include "bridge/placement.h"
#include "engines/native_results.h"
#include "ordering/queue.h"
#include "residency/residency.h"
#include "storage/addresses.h"
#include "storage/pinned.h"
#include "tensor/given_addresses.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

using torch::jit::Stack;

struct Devices {
  // Where results go: the `device` argument, else the first unimem operand's device.
  c10::Device device = c10::kCPU;
  bool mixed = false;  // Some operand is elsewhere.
};

Devices place(Arguments arguments) {
  std::optional<c10::Device> requested, first;
  bool mixed = false;
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) requested = argument.toDevice();
    if (!may_hold_tensors(argument)) continue;
    visit_tensors(argument, [&](const at::Tensor& operand) {
      if (on_unimem(operand)) {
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

Arguments arguments_of(const c10::OperatorHandle& op, const Stack& stack) {
  return torch::jit::last(stack, op.schema().arguments().size());
}

enum class Engines { Any, AnyAtOnce, Cpu };

void run(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack, c10::Device device,
         Engines engines = Engines::Any) {
  std::optional<Plan> place;
  const Call call{op, Plan::of(op, place), keys, *stack, device};
  Engine* engine = engines != Engines::Cpu ? queue::active_engine(device.index()) : nullptr;
  if (call.plan.has_lists && engines == Engines::Any && residency::is_on(engine)) [[unlikely]] {
    const auto run_piece = [&](Stack& piece) { run(op, keys, &piece, device, Engines::AnyAtOnce); };
    if (try_in_chunks(*engine, op.schema(), *stack, run_piece)) return;
  }
  if (call.plan.stand_in && !(engine && op.hasKernelForDispatchKey(engine->key()))) [[unlikely]] {
    return call.plan.stand_in->callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd,
                                                       *stack);
  }
  if (engine && !device.is_cpu()) {
    const Arguments arguments = arguments_of(op, *stack);
    std::string reason = reason_to_stay(*engine, op, call.plan, keys, arguments);
    if (call.plan.touches_bytes && reason.empty()) {
      std::exception_ptr refusal = run_on(engine, call);
      if (refusal && prepare_second_try(*engine, op, call.plan, arguments, refusal)) [[unlikely]] {
        Call again = call;
        again.may_refuse_scratch = false;
        refusal = run_on(engine, again);
      }
      if (!refusal) return;
      reason = reason_after_refusal(op, call.plan, arguments, refusal);
    }
    if (call.plan.touches_bytes || keys.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1) {
      audit::note_fallback(op.schema().name(), reason);
    }
  }
  try {
    run_on(/*engine=*/nullptr, call);
  } catch (const CannotGrow&) {
    if (call.plan.touches_bytes) throw;
    Plan growing = call.plan;  // set_ has to grow a storage that is on the GPU.
    growing.touches_bytes = true;
    run_on(/*engine=*/nullptr, {op, growing, keys, *stack, device});
  }
  residency::return_to_given_addresses();
}

// For a call whose unimem operand is in the GPU's own memory, and whose others are on the CPU: the
// stock device's kernel takes them as they are. False if the cpu engine has to run it.
bool try_across_the_link(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack,
                         const at::Tensor& ours, audit::Crossing why, bool waits) {
  if (waits) refuse_in_capture("A copy between the host and the device");
  Engine* engine = queue::chosen_engine();
  if (!engine || keys.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1 ||
      !engine->supports(ours.scalar_type())) {
    return false;
  }
  const bool crosses = running_capture || is_on_gpu(storage_of(ours));
  // A kernel can make a download from the host's memory late too. See tensor/cuda_copies.cpp.
  if (!crosses && (waits || !engine->device().is_cuda() || residency::is_on(engine))) return false;
  std::optional<Plan> place;
  const Call call{op,     Plan::of(op, place), keys,
                  *stack, ours.device(),       /*passes_cpu_operands=*/true};
  const size_t nbytes = payload_bytes(ours);
  const uint64_t before = queue::position();
  if (const std::exception_ptr refusal = run_on(engine, call)) {
    audit::note_fallback(op.schema().name(),
                         reason_after_refusal(op, call.plan, arguments_of(op, *stack), refusal));
    return false;
  }
  crosses ? audit::note_crossing(why, nbytes)
          : audit::note_unstoppable_copy("copy_ between devices", nbytes);
  if (waits && nbytes > 0) queue::note_drained(before);
  if (!waits && why == audit::Crossing::CopyToHost) {
    const Ownership lock;  // Or an earlier position could replace another thread's later one.
    pending::last_pinned_write = queue::position();
  }
  return true;
}

// Only into pinned memory does the stock device copy late. Pages that we registered would be too.
bool try_download(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Arguments arguments = arguments_of(op, *stack);
  const at::Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
  if (!is_dense(target) || !is_dense(source) || !on_unimem(source)) return false;
  const bool late =
      arguments[2].toBool() && is_from_pinned_allocator(*storage_of(target).unsafeGetStorageImpl());
  stack->back() = late;
  return try_across_the_link(op, keys, stack, source, audit::Crossing::CopyToHost, !late);
}

// Each replay reads the pinned bytes as they are then, so they have to stay where they are.
bool try_captured_upload(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const Arguments arguments = arguments_of(op, *stack);
  const at::Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
  if (!is_dense(source) || !arguments[2].toBool() ||
      !is_from_pinned_allocator(*storage_of(source).unsafeGetStorageImpl())) {
    return false;
  }
  export_while_it_lives(storage_of(source));
  return try_across_the_link(op, keys, stack, target, audit::Crossing::CopyToGpu, /*waits=*/false);
}

// A library's kernel has the engine's own tensors, and may also use a global tensor of ours, or
// leave a cached one to a program that cannot tell the two apart. True if there was such an
// operand.
bool adopt_engines_operands(const c10::FunctionSchema& schema, Stack& stack) {
  const bool is_in_a_kernel = engine_at_work || NativeResults::current_engine();
  Engine* engine = is_in_a_kernel ? queue::active_engine() : engine_meant_by_the_program();
  bool found = false;
  for (size_t i = 0, count = engine ? schema.arguments().size() : 0; i < count; ++i) {
    const c10::Argument& parameter = schema.arguments()[i];
    if (parameter.name() == "dropout_state") continue;
    change_tensors(stack[stack.size() - count + i], [&](const at::Tensor& operand) {
      // A new shape or a gradient would not reach the engine's tensor.
      const bool would_lose = (parameter.is_out() && operand.numel() == 0) ||
                              (operand.requires_grad() && c10::GradMode::is_enabled());
      if (operand.device() != engine->device() || operand.is_cpu() || !is_dense(operand) ||
          !has_plain_bytes(operand) || would_lose) {
        return operand;
      }
      return found = true, adopt_foreign(*engine, operand);
    });
  }
  return found;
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
  const Devices devices = place(arguments);
  if (flags::strict_devices)
    refuse_other_generators_and_storages(schema, arguments, devices.device);
  if (!devices.mixed) return run(op, keys, stack, devices.device);

  if (adopt_engines_operands(schema, *stack)) return bridge(op, keys, stack);
  const auto needs_gradient = check_mixed_devices(schema, arguments, devices.device);
  run(op, keys, stack, devices.device);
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
  const c10::Device device = place(arguments).device;
  const std::string_view reason = audit::copy_reason;
  if (!arguments[1].isTensor()) {
    if (self.device() != device) {
      audit::note_copy(reason.empty() ? "_to_copy between devices" : reason, payload_bytes(self));
    }
  } else if (const at::Tensor& source = arguments[1].toTensor(); self.device() != source.device()) {
    if (self.is_cpu() && try_download(op, keys, stack)) return;
    if (running_capture && source.is_cpu() && try_captured_upload(op, keys, stack)) return;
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
    stack->back() = false;  // The cpu engine is done when it returns, also beside a native GPU.
    if (source.is_cpu() && is_dense(source) &&
        try_across_the_link(op, keys, stack, self, audit::Crossing::CopyToGpu, /*waits=*/true)) {
      return;
    }
  } else {
    return run(op, keys, stack, device);
  }
  run(op, keys, stack, device, Engines::Cpu);
}

void bridge_read_scalar(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  const audit::Span span(op.schema().name());
  const at::Tensor& self = stack->back().toTensor();
  if (try_across_the_link(op, keys, stack, self, audit::Crossing::CopyToHost, /*waits=*/true))
    return;
  Uses reading(self.storage(), Intent::Read);
  for_host(reading);
  audit::note_cpu_op();
  const at::Scalar value = at::native::_local_scalar_dense_cpu(self);
  reading.end();
  stack->back() = value;
}

}  // namespace unimem
