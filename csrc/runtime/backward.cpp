#include "runtime/backward.h"

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/engine.h>

#include <memory>

#include "base/flags.h"
#include "engines/registry.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

using torch::autograd::edge_list;
using torch::autograd::variable_list;

// Set at import. See Note [Statics are made before any fork].
torch::autograd::Engine *torchs_engine = nullptr, *forwarding_engine = nullptr;
std::optional<c10::DeviceType> native_gpu;

// Not at import: on a GPU machine this starts threads, which rule out a later fork.
void start_without_device_thread() {
  const HideDevices hidden;
  torchs_engine->initialize_device_threads_pool();  // Only the first call does anything.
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
  if (native_gpu) nodes_.emplace(roots, gradients, *native_gpu).enter_streams();
  if (flags::in_use) c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
}

BackwardPass::~BackwardPass() {
  c10::AutogradState::get_tls_state().set_multithreading_enabled(multithreading_);
}

void register_autograd_engine() {
  torchs_engine = &torch::autograd::Engine::get_default_engine();
  forwarding_engine = new ForwardingEngine<>();
  if (const auto gpus = built_gpus(); !gpus.empty()) native_gpu = gpus[0];
  torch::autograd::set_default_engine_stub(
      []() -> torch::autograd::Engine& { return *forwarding_engine; });
}

}  // namespace unimem
