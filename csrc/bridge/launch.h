// Runs an op on a GPU engine, if it can.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "engines/engine.h"

namespace unimem {

// False, with the stack as it was, if the op has to run on the cpu engine. An audit is told why.
bool try_launch(Engine& engine, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                torch::jit::Stack* stack, c10::Device device);

}  // namespace unimem
