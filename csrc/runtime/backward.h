// What every backward pass needs, now that there may be two accelerators.
//
// Note [No device thread]
// torch's autograd engine starts a thread for each accelerator the first time that it runs. For
// host memory that thread only does harm: it adds a hand-over to every pass and a second OpenMP
// pool, and once it exists no forked child can run backward, not even on the CPU. So the engine is
// started while the guard reports no devices, and once unimem is in use every pass runs with
// multithreading off.
//
// Note [A node needs the accelerator's stream]
// Autograd asserts that a node whose gradient is on any accelerator has a stream of the one in the
// slot. So a pass through a native GPU's tensors sees that GPU in the slot. If it has unimem nodes
// as well, the GPU's nodes are relabelled as unimem's for its duration, and run on the caller's
// streams.
#pragma once

#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/function.h>

#include <optional>
#include <vector>

#include "move/in_backward.h"
#include "runtime/slot.h"

namespace unimem {

// Lives for as long as its thread runs one pass.
class BackwardPass {
 public:
  // `gradients` stand for any roots that are not among `roots`.
  BackwardPass(const torch::autograd::edge_list& roots, const std::vector<at::Tensor>& gradients);
  BackwardPass(const BackwardPass&) = delete;
  BackwardPass& operator=(const BackwardPass&) = delete;
  ~BackwardPass();

  // With one root, the engine would take the first stream from the gradient, and not from a node.
  bool needs_two_roots() const { return gpu_.has_value(); }

 private:
  struct Relabelled {
    torch::autograd::Edge input;
    torch::autograd::InputMetadata original;
  };

  void relabel(const torch::autograd::edge_list& inputs, c10::DeviceType gpu);

  const bool multithreading_;
  std::optional<slot::View> view_;
  std::optional<RelabelledGpu> gpu_;
  std::optional<c10::Stream> outer_stream_;
  std::vector<Relabelled> relabelled_;
  std::vector<c10::Device> with_other_streams_;
};

}  // namespace unimem
