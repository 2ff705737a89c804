#include "move/in_backward.h"

#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include "base/torch_internals.h"
#include "pool/devices.h"
#include "storage/shared_bytes.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

thread_local std::optional<c10::DeviceType> relabelled_type;

bool is_sole_owner(const at::Tensor& tensor) {
  if (tensor.use_count() > 1 || internals::has_python_object(tensor) || !is_dense(tensor))
    return false;
  // A view holds its base, which holds the storage too.
  const bool private_base = tensor.is_view() && tensor._base().use_count() == 1 &&
                            tensor._base().storage().is_alias_of(tensor.storage());
  const c10::Storage& storage = tensor.storage();
  return storage.use_count() == (private_base ? 2 : 1) && storage.resizable() &&
         !has_other_owners(storage);
}

// A checkpoint runs its forward again under saved-tensor hooks or, if reentrant, in its own node.
bool is_recomputing() {
  if (!c10::GradMode::is_enabled()) return false;
  if (internals::has_saved_tensor_hooks()) return true;
  const auto node = torch::autograd::get_current_node();
  return node && node->name() == "CheckpointFunctionBackward";
}

}  // namespace

RelabelledGpu::RelabelledGpu(c10::DeviceType type) : outer_(std::exchange(relabelled_type, type)) {}

RelabelledGpu::~RelabelledGpu() {
  relabelled_type = outer_;
}

c10::Device RelabelledGpu::label(c10::Device gpu) {
  return {kUnimem, static_cast<c10::DeviceIndex>(kMostDevices + std::max<int>(gpu.index(), 0))};
}

std::optional<c10::Device> RelabelledGpu::behind(c10::Device label) {
  if (label.index() < kMostDevices || label.type() != kUnimem || !relabelled_type) return {};
  return c10::Device(*relabelled_type, static_cast<c10::DeviceIndex>(label.index() - kMostDevices));
}

bool is_in_backward() {
  return torch::autograd::get_current_graph_task_id() != -1;
}

bool may_become_a_shared_gradient(const at::Tensor& tensor) {
  return is_in_backward() && !is_sole_owner(tensor) && !is_recomputing();
}

}  // namespace unimem
