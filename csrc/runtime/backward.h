// What every backward pass needs, now that there may be two accelerators.
//
// Note [No device thread]
// torch's autograd engine starts a thread for each accelerator the first time that it runs. For
// host memory that thread only does harm: it adds a hand-over to every pass and a second OpenMP
// pool, and once it exists no forked child can run backward, not even on the CPU. So the engine is
// started while the guard reports no devices, and once unimem is in use every pass runs with
// multithreading off.
#pragma once

#include <torch/csrc/autograd/edge.h>
#include <torch/csrc/autograd/function.h>

#include <optional>
#include <vector>

#include "runtime/mixed_pass.h"

namespace unimem {

// Lives for as long as its thread runs one pass. It may wait for others, so make it without the
// GIL.
class BackwardPass {
 public:
  // `gradients` stand for any roots that are not among `roots`.
  BackwardPass(const torch::autograd::edge_list& roots, const std::vector<at::Tensor>& gradients);
  BackwardPass(const BackwardPass&) = delete;
  BackwardPass& operator=(const BackwardPass&) = delete;
  ~BackwardPass();

  // With one root, the engine would take the first stream from the gradient, and not from a node.
  bool needs_two_roots() const { return nodes_ && nodes_->are_relabelled(); }

 private:
  const bool multithreading_;
  std::optional<PassNodes> nodes_;
};

}  // namespace unimem
