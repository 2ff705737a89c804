// Lets one backward pass run through both unimem's tensors and a native GPU's.
//
// Note [A node needs the accelerator's stream]
// Autograd asserts that a node whose gradient is on any accelerator has a stream of the one in the
// slot. So a pass through a native GPU's tensors sees that GPU in the slot. If it has unimem nodes
// as well, the GPU's nodes are relabelled as unimem's for its duration, and run on the caller's
// streams.
//
// Note [Passes share their nodes]
// Other threads' passes may go through the same nodes, as they do through a weight's. So a label is
// counted, and the last pass that uses it takes it off. A pass that finds a label on one of its
// nodes relabels all of them, and takes the streams of the passes that came before it. A pass that
// began without labels cannot follow such a change, so a node is relabelled only after those end.
#pragma once

#include <torch/csrc/autograd/function.h>

#include <optional>
#include <thread>
#include <vector>

#include "move/in_backward.h"
#include "runtime/slot.h"

namespace unimem {

// The nodes of one pass, in a build of torch that has a GPU. Make it without the GIL.
class PassNodes {
 public:
  PassNodes(const torch::autograd::edge_list& roots, const std::vector<at::Tensor>& gradients,
            c10::DeviceType gpu);
  PassNodes(const PassNodes&) = delete;
  ~PassNodes();

  // Apart from the constructor, so that the labels come off if the GPU fails here.
  void enter_streams();
  bool are_relabelled() const { return gpu_.has_value(); }

 private:
  struct Shared;

  static Shared* shared_by_this_process;

  void choose_streams(c10::DeviceType gpu);
  bool must_wait() const;
  void relabel(c10::DeviceType gpu);

  Shared& shared_;
  torch::autograd::edge_list inputs_;      // Those that are on unimem or the GPU.
  std::optional<std::thread::id> thread_;  // None if autograd's device threads may run the pass.
  std::optional<slot::View> view_;
  std::optional<RelabelledGpu> gpu_;
  std::optional<c10::Stream> outer_stream_;
  // The streams that this pass runs on, where they are not both the caller's and the forward's.
  std::vector<c10::Stream> other_streams_;
  std::vector<c10::Stream> callers_streams_;
};

}  // namespace unimem
