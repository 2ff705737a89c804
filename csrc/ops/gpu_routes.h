// Composites that choose their kernels by the device, run so that they choose a GPU engine's.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace unimem {

// Runs an op's composite kernel on the GPU's own route. False, with nothing done, if there is no
// engine that can take one.
bool try_gpu_route(const c10::OperatorHandle& op, torch::jit::Stack* stack);

// For an op, such as _fused_rms_norm, that a GPU has a kernel and a derivative for, and that is a
// composite everywhere else.
void register_gpu_kernel_or_composite(const c10::OperatorName& name);

void register_gpu_routes();

// Whether the op's kernel on the device only stands in front of its composite.
bool has_gpu_route(const std::string& op);

}  // namespace unimem
