#include "runtime/mixed_pass.h"

#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <unordered_map>

#include "base/flags.h"
#include "base/torch_internals.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

using internals::metadata_of;
using torch::autograd::Edge;
using torch::autograd::edge_list;
using torch::autograd::InputMetadata;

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

// It has a const member, and so cannot be assigned.
void overwrite(InputMetadata& metadata, const InputMetadata& value) {
  std::destroy_at(&metadata);
  std::construct_at(&metadata, value);
}

void synchronize_all(const std::vector<c10::Stream>& streams) {
  for (const c10::Stream stream : streams) {
    c10::impl::VirtualGuardImpl(stream.device_type()).synchronizeDevice(stream.device_index());
  }
}

// The one of `streams` that is on `first`'s device. If there is none, `first` becomes it.
c10::Stream stream_beside(c10::Stream first, std::vector<c10::Stream>& streams) {
  const auto found = std::ranges::find(streams, first.device(), &c10::Stream::device);
  return found == streams.end() ? streams.emplace_back(first) : *found;
}

}  // namespace

struct PassNodes::Shared {
  struct Label {
    InputMetadata original;
    size_t passes = 0;
    bool is_on = false;
  };

  bool has_label(const Edge& input) const { return labels.contains(&metadata_of(input)); }
  const InputMetadata& original_of(const Edge& input) const {
    const auto found = labels.find(&metadata_of(input));
    return found == labels.end() ? metadata_of(input) : found->second.original;
  }

  std::mutex mutex;
  std::condition_variable changed;
  std::unordered_map<const InputMetadata*, Label> labels;
  std::vector<const PassNodes*> without_labels;
  std::vector<std::thread::id> waiting;
  size_t with_labels = 0;
  // Those of the passes with labels.
  std::optional<c10::Stream> stream;
  std::vector<c10::Stream> gpu_streams;
};

// A forked child has none of the other threads, whose passes would never end there.
PassNodes::Shared* PassNodes::shared_by_this_process = [] {
  pthread_atfork(nullptr, nullptr, [] { shared_by_this_process = new Shared(); });
  return new Shared();
}();

PassNodes::PassNodes(const edge_list& roots, const std::vector<at::Tensor>& gradients,
                     c10::DeviceType gpu)
    : shared_(*shared_by_this_process), inputs_(inputs_below(roots)) {
  if (flags::in_use) thread_ = std::this_thread::get_id();
  bool ours = false, native = false, meets_a_label = false, has_nested = false;
  const auto note = [&](c10::Device device) {
    ours |= device.type() == kUnimem;
    native |= device.type() == gpu;
    return device.type() == kUnimem || device.type() == gpu;
  };
  for (const at::Tensor& gradient : gradients) note(gradient.device());
  std::unique_lock lock(shared_.mutex);
  std::erase_if(inputs_, [&](const Edge& input) {
    const InputMetadata& metadata = shared_.original_of(input);
    if (!note(metadata.device())) return true;
    meets_a_label |= shared_.has_label(input);
    has_nested |= metadata.is_cpp_nested_tensor();
    return false;
  });
  view_.emplace(ours || meets_a_label || (!native && slot::is_ours()));
  if (!meets_a_label && !(native && slot::is_ours())) {
    shared_.without_labels.push_back(this);
    return;
  }
  TORCH_CHECK_NOT_IMPLEMENTED(
      !has_nested, "A backward pass through both unimem and ", gpu, " tensors cannot have strided ",
      "nested tensors. Use layout=torch.jagged, or keep the model on one of the two devices.");
  choose_streams(gpu);
  for (const Edge& input : inputs_) {
    const InputMetadata& metadata = metadata_of(input);
    ++shared_.labels.try_emplace(&metadata, Shared::Label{metadata}).first->second.passes;
  }
  shared_.waiting.push_back(std::this_thread::get_id());
  shared_.changed.wait(lock, [&] { return !must_wait(); });
  std::erase(shared_.waiting, std::this_thread::get_id());
  relabel(gpu);
}

void PassNodes::choose_streams(c10::DeviceType gpu) {
  if (shared_.with_labels == 0) {
    shared_.stream = c10::impl::VirtualGuardImpl(kUnimem).getStream(resolve_device(-1));
    shared_.gpu_streams.clear();
  }
  const c10::impl::VirtualGuardImpl guard(gpu);
  for (const Edge& input : inputs_) {
    const InputMetadata& metadata = shared_.original_of(input);
    if (metadata.device().type() != gpu) continue;
    const c10::Stream current = guard.getStream(metadata.device());
    const c10::Stream chosen = stream_beside(current, shared_.gpu_streams);
    if (chosen != current || chosen != metadata.stream()) stream_beside(chosen, other_streams_);
  }
  ++shared_.with_labels;
}

// A pass cannot end while one that it has started waits here, so nobody waits for such a pass.
bool PassNodes::must_wait() const {
  const bool is_nested = torch::autograd::get_current_graph_task_id() != -1;
  const auto has_label = [&](const Edge& input) { return shared_.has_label(input); };
  return std::ranges::any_of(shared_.without_labels, [&](const PassNodes* other) {
    const bool is_held_up =
        other->thread_ ? std::ranges::count(shared_.waiting, *other->thread_) > 0 : is_nested;
    return !is_held_up && std::ranges::any_of(other->inputs_, has_label);
  });
}

void PassNodes::relabel(c10::DeviceType gpu) {
  gpu_.emplace(gpu);
  outer_stream_ = pin_stream(shared_.stream);
  for (const Edge& input : inputs_) {
    InputMetadata& metadata = metadata_of(input);
    if (std::exchange(shared_.labels.at(&metadata).is_on, true)) continue;
    const c10::Device device = metadata.device();
    const bool native = device.type() == gpu;
    // The engine compares no devices for a subclass. The new metadata takes the pinned stream.
    overwrite(metadata, {metadata.options().device(native ? RelabelledGpu::label(device) : device),
                         torch::autograd::SymIntSmallVec(metadata.shape_as_dim_vector()),
                         native || metadata.is_tensor_subclass(), metadata.is_nested_tensor(),
                         metadata.grad_dtype()});
  }
}

void PassNodes::enter_streams() {
  synchronize_all(other_streams_);
  for (c10::Stream stream : other_streams_) {
    callers_streams_.push_back(
        c10::impl::VirtualGuardImpl(stream.device_type()).exchangeStream(stream));
  }
}

PassNodes::~PassNodes() {
  std::unique_lock lock(shared_.mutex);
  if (!gpu_) {
    std::erase(shared_.without_labels, this);
    shared_.changed.notify_all();
    return;
  }
  --shared_.with_labels;
  for (const Edge& input : inputs_) {
    const auto label = shared_.labels.find(&metadata_of(input));
    if (--label->second.passes > 0) continue;
    overwrite(metadata_of(input), label->second.original);
    shared_.labels.erase(label);
  }
  lock.unlock();
  pin_stream(outer_stream_);
  try {
    for (c10::Stream stream : callers_streams_) {
      c10::impl::VirtualGuardImpl(stream.device_type()).exchangeStream(stream);
    }
    synchronize_all(other_streams_);
  } catch (const c10::Error& error) {
    TORCH_WARN("The GPU failed during a backward pass: ", error.msg());
  }
}

}  // namespace unimem
