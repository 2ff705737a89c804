// Runs an op on a GPU engine, if it can.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "bridge/arguments.h"
#include "engines/engine.h"

namespace unimem {

// False, with the stack as it was, if the op has to run on the cpu engine. An audit is told why.
bool try_launch(Engine& engine, const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                torch::jit::Stack* stack, c10::Device device);

// Why the cpu engine takes over from a kernel that threw `refusal`. Throws that if it must not.
std::string reason_after_refusal(const c10::OperatorHandle& op, Arguments arguments,
                                 std::exception_ptr refusal);

}  // namespace unimem
