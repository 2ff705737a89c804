#include "runtime/backward.h"

#include <c10/core/AutogradState.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/engine.h>

#include <memory>

#include "base/flags.h"
#include "engines/registry.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

using torch::autograd::edge_list;
using torch::autograd::InputMetadata;
using torch::autograd::variable_list;

// Set at import. See Note [Statics are made before any fork].
torch::autograd::Engine *torchs_engine = nullptr, *forwarding_engine = nullptr;
std::optional<c10::DeviceType> native_gpu;

// Not at import: on a GPU machine this starts threads, which rule out a later fork.
void start_without_device_thread() {
  const HideDevices hidden;
  torchs_engine->initialize_device_threads_pool();  // Only the first call does anything.
}

// Every input of every node, as an edge.
edge_list inputs_below(const edge_list& roots) {
  edge_list inputs, unvisited = roots;
  ska::flat_hash_set<const void*> seen;
  while (!unvisited.empty()) {
    const auto node = std::move(unvisited.back().function);
    unvisited.pop_back();
    if (!node || !seen.insert(node.get()).second) continue;
    for (uint32_t i = 0; i < node->num_inputs(); ++i) inputs.emplace_back(node, i);
    unvisited.insert(unvisited.end(), node->next_edges().begin(), node->next_edges().end());
  }
  return inputs;
}

InputMetadata& metadata_of(const torch::autograd::Edge& input) {
  return input.function->mutable_input_metadata(input.input_nr);
}

// It has a const member, and so cannot be assigned.
void overwrite(InputMetadata& metadata, const InputMetadata& value) {
  std::destroy_at(&metadata);
  std::construct_at(&metadata, value);
}

void synchronize_all(const std::vector<c10::Device>& gpus) {
  for (const c10::Device gpu : gpus) {
    c10::impl::VirtualGuardImpl(gpu.type()).synchronizeDevice(gpu.index());
  }
}

// For the passes that C++ starts, as TorchScript does. Python's go to torch's engine directly.
// The options that follow the gradients differ between versions.
template <typename Execute = decltype(&torch::autograd::Engine::execute)>
class ForwardingEngine;

template <typename... Options>
class ForwardingEngine<variable_list (torch::autograd::Engine::*)(const edge_list&,
                                                                  const variable_list&, Options...)>
    final : public torch::autograd::Engine {
 public:
  variable_list execute(const edge_list& roots, const variable_list& gradients,
                        Options... options) override {
    const BackwardPass pass(roots, {});
    edge_list all_roots = roots;
    variable_list all_gradients = gradients;
    all_roots.resize(roots.size() + pass.needs_two_roots());
    if (pass.needs_two_roots()) all_gradients.push_back(gradients.front());  // It leads nowhere.
    return torchs_engine->execute(all_roots, all_gradients, std::forward<Options>(options)...);
  }

  std::unique_ptr<torch::autograd::AnomalyMetadata> make_anomaly_metadata() override {
    return torchs_engine->make_anomaly_metadata();
  }

  std::unique_ptr<torch::autograd::SavedVariableHooks> get_default_saved_variable_hooks() override {
    return torchs_engine->get_default_saved_variable_hooks();
  }
};

}  // namespace

BackwardPass::BackwardPass(const edge_list& roots, const std::vector<at::Tensor>& gradients)
    : multithreading_(c10::AutogradState::get_tls_state().get_multithreading_enabled()) {
  start_without_device_thread();
  if (native_gpu) {
    const edge_list inputs = inputs_below(roots);
    bool ours = false, native = false;
    const auto note = [&](c10::Device device) {
      ours |= device.type() == kUnimem;
      native |= device.type() == *native_gpu || RelabelledGpu::behind(device);
    };
    for (const auto& input : inputs) note(metadata_of(input).device());
    for (const at::Tensor& gradient : gradients) note(gradient.device());
    view_.emplace(ours || (!native && slot::is_ours()));
    if (native && slot::is_ours()) relabel(inputs, *native_gpu);
  }
  if (flags::in_use) c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

void BackwardPass::relabel(const edge_list& inputs, c10::DeviceType gpu) {
  const c10::impl::VirtualGuardImpl guard(gpu);
  for (const auto& input : inputs) {
    const InputMetadata& metadata = metadata_of(input);
    const c10::Device device = metadata.device();
    TORCH_CHECK_NOT_IMPLEMENTED(
        device.is_cpu() || !metadata.is_cpp_nested_tensor(),
        "A backward pass through both unimem and ", gpu, " tensors cannot have strided nested ",
        "tensors. Use layout=torch.jagged, or keep the model on one of the two devices.");
    if (device.type() == gpu && metadata.stream() != guard.getStream(device) &&
        std::count(with_other_streams_.begin(), with_other_streams_.end(), device) == 0) {
      with_other_streams_.push_back(device);
    }
  }
  synchronize_all(with_other_streams_);
  gpu_.emplace(gpu);
  outer_stream_ = pin_stream(c10::impl::VirtualGuardImpl(kUnimem).getStream(resolve_device(-1)));
  for (const auto& input : inputs) {
    InputMetadata& metadata = metadata_of(input);
    const c10::Device device = metadata.device();
    const bool native = device.type() == gpu;
    if (!native && device.type() != kUnimem) continue;
    relabelled_.push_back({input, metadata});
    // The engine compares no devices for a subclass. The new metadata takes the pinned stream.
    overwrite(metadata, {metadata.options().device(native ? RelabelledGpu::label(device) : device),
                         torch::autograd::SymIntSmallVec(metadata.shape_as_dim_vector()),
                         native || metadata.is_tensor_subclass(), metadata.is_nested_tensor(),
                         metadata.grad_dtype()});
  }
}

BackwardPass::~BackwardPass() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(multithreading_);
  if (!gpu_) return;
  for (const Relabelled& entry : relabelled_) overwrite(metadata_of(entry.input), entry.original);
  pin_stream(outer_stream_);
  try {
    synchronize_all(with_other_streams_);
  } catch (const c10::Error& error) {
    TORCH_WARN("The GPU failed during a backward pass: ", error.msg());
  }
}

void register_autograd_engine() {
  torchs_engine = &torch::autograd::Engine::get_default_engine();
  forwarding_engine = new ForwardingEngine<>();
  if (const auto gpus = built_gpus(); !gpus.empty()) native_gpu = gpus[0];
  torch::autograd::set_default_engine_stub(
      []() -> torch::autograd::Engine& { return *forwarding_engine; });
}

}  // namespace unimem
