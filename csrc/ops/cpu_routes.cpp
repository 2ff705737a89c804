// Composites above autograd that branch on the device, steered onto the CPU's branch where
// they do not take a GPU's.
#include <ATen/native/SparseTensorUtils.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/dropout_native.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/jit/frontend/tracer.h>

#include "base/audit.h"
#include "base/flags.h"
#include "base/torch_internals.h"
#include "bridge/arguments.h"
#include "bridge/bridge.h"
#include "engines/engine.h"
#include "move/retag.h"
#include "ops/disguise.h"
#include "ops/gpu_routes.h"
#include "ops/overrides.h"
#include "ops/register.h"
#include "ops/traced_attention.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "random/generator.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

// To torch.jit.trace a tensor and its twin are one value, so the trace is the CPU's.
at::Tensor twin_of(const at::Tensor& tensor, c10::Device device) {
  if (!can_retag(tensor)) return tensor.to(device);
  const auto make = [&] {
    if (device.is_cpu()) return view_to_read(tensor);
    const at::Tensor lazy = lazy_move(tensor, device).result;
    return lazy.defined() ? lazy : tensor.to(device);
  };
  if (!torch::jit::tracer::isTracing()) return make();
  torch::jit::Value* value = torch::jit::tracer::getValueTrace(tensor);
  const at::Tensor twin = [&] {
    const auto resume = c10::make_scope_exit(torch::jit::tracer::pauseTracing());
    return make();
  }();
  torch::jit::tracer::setValueTrace(twin, value);
  return twin;
}

// Runs an op that writes no operand, autograd and all, on differentiable CPU views of them.
void run_on_cpu_views(const c10::OperatorHandle& op, torch::jit::Stack* stack, c10::Device device) {
  const size_t base = stack->size() - op.schema().arguments().size();
  audit::note_kernels(/*on_a_gpu=*/false);
  for (size_t i = base; i < stack->size(); ++i) {
    change_tensors((*stack)[i], [&](at::Tensor operand) {
      return operand.is_privateuseone() ? twin_of(operand, c10::kCPU) : operand;
    });
  }
  {
    const ResultScope results(device);
    const NativeAutocast autocast;
    const DrawingScope drawing(device);
    op.callBoxed(stack);
  }
  for (size_t i = base; i < stack->size(); ++i) {
    change_tensors((*stack)[i], [&](const at::Tensor& result) { return twin_of(result, device); });
  }
}

const c10::OperatorHandle kDropout =
    c10::Dispatcher::singleton().findSchemaOrThrow("aten::dropout", "");

// Other devices get native_dropout, which rounds differently.
at::Tensor dropout(const at::Tensor& input, double p, bool train) {
  if (is_overridden(kDropout)) {
    torch::jit::Stack stack{input, p, train};
    return try_override(kDropout, &stack), stack[0].toTensor();
  }
  if (!train || !(p > 0 && p < 1) || input.sym_numel() == 0 ||
      (queue::active_engine() && flags::random == Random::Engine)) {
    return at::native::dropout(input, p, train);
  }
  if (input.is_complex()) {  // Newer versions of torch have a rule for it, and older ones an error.
    torch::jit::Stack stack{input, p, train};
    return run_on_cpu_views(kDropout, &stack, input.device()), stack[0].toTensor();
  }
  at::Tensor scale = at::empty_like(input);
  return input * scale.bernoulli_(1 - p).div_(1 - p);
}

// Given the CPU's choice, attention calls the CPU's flash kernel, which the bridge serves. A GPU
// engine lacks that one. It is asked here only if it cannot take its own route, and has the kernels
// of the math route.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout_p, bool is_causal,
                         std::optional<double> scale, bool enable_gqa) {
  const Engine* engine = queue::active_engine();
  const auto fused =
      gpus_choice_when_traced(query, key, value, mask, dropout_p, is_causal, scale, enable_gqa);
  if (fused == at::SDPBackend::efficient_attention || fused == at::SDPBackend::cudnn_attention ||
      fused == at::SDPBackend::overrideable) {
    return static_cast<int64_t>(*fused);
  }
  if (engine && engine->has_own_routes() && at::globalContext().userEnabledMathSDP()) {
    return static_cast<int64_t>(at::SDPBackend::math);
  }
  const auto cpus_choice = [&] {
    return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout_p, is_causal, scale,
                                             enable_gqa);
  };
  const at::Context& enabled = at::globalContext();
  if (enabled.userEnabledMathSDP() ||
      !(enabled.userEnabledFlashSDP() || enabled.userEnabledMemEfficientSDP() ||
        enabled.userEnabledCuDNNSDP())) {
    return cpus_choice();
  }
  // The program has named a GPU's kernels, which take calls that the CPU's fused one does not.
  try {
    const DroppingWarnings reasons_for_refusal;
    if (!engine) return cpus_choice();
  } catch (const c10::Error&) {
  }
  return static_cast<int64_t>(at::SDPBackend::math);
}

// Given unimem tensors, torch's LSTMs and GRUs call fused cells, which the CPU has no kernel for.
bool can_run_cells(const Engine& engine, const at::Tensor& input) {
  static const auto cell =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::_thnn_fused_gru_cell", "");
  return engine.supports(input.scalar_type()) && cell.hasKernelForDispatchKey(engine.key());
}

// What an RNN comes down to on a device with no kernels for it, forward and backward.
constexpr std::string_view kStepsOfAnRnn[] = {"aten::linear",
                                              "aten::matmul",
                                              "aten::addmm",
                                              "aten::mm",
                                              "aten::add",
                                              "aten::add_",
                                              "aten::sub",
                                              "aten::mul",
                                              "aten::mul_",
                                              "aten::sigmoid",
                                              "aten::sigmoid_",
                                              "aten::tanh",
                                              "aten::tanh_",
                                              "aten::relu",
                                              "aten::cat",
                                              "aten::stack",
                                              "aten::dropout",
                                              "aten::sum",
                                              "aten::sigmoid_backward",
                                              "aten::tanh_backward",
                                              "aten::threshold_backward"};

// False, with nothing done, unless the user has a kernel for the RNN or for a step of it.
bool try_rnn_with_overrides(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (try_override(op, stack)) return true;
  const std::string& name = op.schema().name();
  if ((name.starts_with("aten::lstm") && is_any_overridden({"aten::_thnn_fused_lstm_cell"})) ||
      (name.starts_with("aten::gru") && is_any_overridden({"aten::_thnn_fused_gru_cell"}))) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack), true;
  }
  if (is_being_traced() || !is_any_overridden(kStepsOfAnRnn)) return false;
  run_in_disguise(c10::kMeta, op, stack);
  return true;
}

void run_rnn(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const size_t base = stack->size() - op.schema().arguments().size();
  const Arguments arguments(stack->data() + base, stack->size() - base);
  std::optional<c10::Device> device;
  for (const c10::IValue& argument : arguments) {
    visit_tensors(argument, [&](const at::Tensor& operand) {
      if (!device && operand.is_privateuseone()) device = operand.device();
    });
  }
  if (flags::strict_devices) check_mixed_devices(op.schema(), arguments, *device);
  if (try_rnn_with_overrides(op, stack)) return;
  const Engine* engine = queue::active_engine(device->index());
  if (engine && !torch::jit::tracer::isTracing()) {
    if (try_gpu_route(op, stack)) return;
    if (can_run_cells(*engine, (*stack)[base].toTensor())) {
      return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
    }
  }
  const audit::Span span(op.schema().name());
  if (engine) audit::note_fallback(op.schema().name(), "the engine has no cell for this call");
  run_on_cpu_views(op, stack, *device);
}

bool would_leave_channels_last(Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  if (!on_unimem(input) || !at::GradMode::is_enabled() || queue::active_engine() ||
      torch::jit::tracer::isTracing()) {
    return false;
  }
  bool plain = true, backward = false;
  for (const c10::IValue& argument : arguments) {
    visit_tensors(argument, [&](const at::Tensor& operand) {
      plain = plain && is_dense(operand) && can_retag(operand) &&
              !torch::autograd::isFwGradDefined(operand) && operand.device() == input.device();
      backward |= operand.requires_grad();
    });
  }
  return plain && backward && input.suggest_memory_format() != at::MemoryFormat::Contiguous &&
         !is_any_overridden({"aten::native_group_norm", "aten::native_group_norm_backward"});
}

// Its derivative copies channels-last operands for a kernel that rounds differently.
void run_group_norm(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  if (!would_leave_channels_last(arguments)) {
    return op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  }
  const audit::Span span(op.schema().name());
  run_on_cpu_views(op, stack, arguments[0].toTensor().device());
}

// torch checks a tensor of quantiles only on the CPU. Elsewhere a negative one can give a value.
// On a GPU engine the check would cost a wait, which the stock device does not pay.
void run_quantile(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (try_override(op, stack)) return;
  const at::Tensor q = torch::jit::peek(*stack, 1, op.schema().arguments().size()).toTensor();
  if (on_unimem(q) && is_dense(q) && q.is_floating_point() && can_retag(q) &&
      !queue::active_engine() && !torch::jit::tracer::isTracing()) {
    const at::Tensor values = view_to_read(q.detach());
    TORCH_CHECK(values.ge(0).logical_and_(values.le(1)).all().item<bool>(),
                "quantile() q values must be in the range [0, 1]");
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

// Checking a coalesced tensor's invariants calls this past the dispatcher.
at::Tensor flatten_indices(const at::Tensor& indices, at::IntArrayRef sizes) {
  const ResultScope results(indices.device());
  return twin_of(at::sparse::flatten_indices(view_to_read(indices), sizes), indices.device());
}

}  // namespace

void register_cpu_routes() {
  internals::set_flatten_indices(&flatten_indices);
  internals::set_attention_choice(&choose_attention);
  if (internals::kOnlyCpuGroupNormKeepsLayout) {
    kernels_for("aten", c10::DispatchKey::AutogradPrivateUse1)
        .impl("native_group_norm", torch::CppFunction::makeFromBoxedFunction<&run_group_norm>());
  }

  // Inference mode skips the autograd key, so each route is registered under both.
  for (auto key : {c10::DispatchKey::AutogradPrivateUse1, c10::DispatchKey::PrivateUse1}) {
    auto& kernels = kernels_for("aten", key);
    kernels.impl("dropout", TORCH_FN(dropout));
    for (const char* name : {"quantile", "quantile.out", "nanquantile", "nanquantile.out"}) {
      kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_quantile>());
    }
    // On a device these call fused cells that have no CPU kernel, skip oneDNN's LSTM, and multiply
    // their input one step at a time.
    for (const char* name :
         {"lstm.input", "lstm.data", "gru.input", "gru.data", "rnn_tanh.input", "rnn_tanh.data",
          "rnn_relu.input", "rnn_relu.data", "lstm_cell", "gru_cell"}) {
      kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_rnn>());
    }
  }
}

}  // namespace unimem
