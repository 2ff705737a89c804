// Which calls a GPU engine takes.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "bridge/operands.h"
#include "engines/engine.h"

namespace unimem {

// An op whose largest operand has fewer bytes does not repay a launch.
inline std::atomic<size_t> smallest_offload{size_t{64} << 10};

// Whether the op computes tensors from tensors. The others read or change metadata, or a scalar.
bool is_computation(const c10::OperatorHandle& op, Arguments arguments);

// Why this call has to run on the cpu engine, or empty if it need not.
std::string reason_to_stay(const Engine& engine, const c10::OperatorHandle& op,
                           Arguments arguments);

}  // namespace unimem
