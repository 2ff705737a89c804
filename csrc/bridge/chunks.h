// Runs an op over lists of tensors in pieces, if the GPU has no room for all of them at once.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace unimem {

class Engine;

// For an op that treats each position of its lists alone. `run` takes a stack with the arguments
// of one piece. False, with nothing done, if the call fits whole.
bool try_in_chunks(Engine& engine, const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                   c10::function_ref<void(torch::jit::Stack&)> run);

}  // namespace unimem
