// The one kernel behind almost every op: lend the operands, run torch's kernel, adopt the results.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace unimem {

void bridge(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// For ops whose results describe a tensor, and live on the CPU for every device.
void bridge_to_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack);

// For ops that exist to copy between devices, and so take operands on any.
void bridge_copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

void register_hot_ops();

}  // namespace unimem
