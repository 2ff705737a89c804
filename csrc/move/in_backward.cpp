#include "move/in_backward.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "base/torch_internals.h"
#include "pool/devices.h"

namespace unimem {
namespace {

thread_local std::optional<c10::DeviceType> relabelled_type;

// A checkpoint runs its forward again under saved-tensor hooks or, if reentrant, in its own node.
bool is_recomputing() {
  if (!c10::GradMode::is_enabled()) return false;
  if (internals::has_saved_tensor_hooks()) return true;
  const auto node = torch::autograd::get_current_node();
  return node && node->name() == "CheckpointFunctionBackward";
}

}  // namespace

RelabelledGpu::RelabelledGpu(c10::DeviceType type) : type_(relabelled_type, type) {}

c10::Device RelabelledGpu::label(c10::Device gpu) {
  return {kUnimem, static_cast<c10::DeviceIndex>(kMostDevices + std::max<int>(gpu.index(), 0))};
}

std::optional<c10::Device> RelabelledGpu::behind(c10::Device label) {
  if (label.index() < kMostDevices || label.type() != kUnimem || !relabelled_type) return {};
  return c10::Device(*relabelled_type, static_cast<c10::DeviceIndex>(label.index() - kMostDevices));
}

bool may_be_moving_a_gradient() {
  return torch::autograd::get_current_graph_task_id() != -1 && !is_recomputing();
}

}  // namespace unimem
