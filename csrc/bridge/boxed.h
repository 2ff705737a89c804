// A plain call from a stack of boxed arguments.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace unimem {

// False, with the stack as it was, if the call has to go the long way.
bool try_plain_call(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack& stack);

}  // namespace unimem
