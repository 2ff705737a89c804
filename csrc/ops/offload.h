// Runs an op on a GPU engine, if it can and should.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>

#include "engines/engine.h"

namespace unimem {

// An op whose largest operand has fewer bytes does not repay a launch.
inline std::atomic<size_t> smallest_offload{size_t{64} << 10};

// False, with the stack as it was, if the op has to run on the cpu engine. An audit is told why.
bool try_offload(Engine& engine, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack, c10::Device device);

}  // namespace unimem
