// Note [Composites see a disguise]
// Attention, RNNs, batch norm and a few others pick their kernels above autograd, by asking whether
// a tensor is on "cuda". Lending them aliases would have autograd record the GPU's tensors. So they
// are shown disguises: tensors with the engine's tag that no kernel ever gets. Each op that the
// composite calls is caught, and runs on the unimem tensors behind them as any op does. The choice
// is then torch's own, in every version and for every GPU.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace unimem {

// Runs one of an op's kernels in that way, with the tag of `native`. Its unimem operands are
// plain and dense.
void run_in_disguise(c10::Device native, const c10::OperatorHandle& op, torch::jit::Stack* stack,
                     c10::DispatchKey kernel = c10::DispatchKey::CompositeImplicitAutograd);

void register_disguises();

}  // namespace unimem
