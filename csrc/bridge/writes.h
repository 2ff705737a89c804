// What has to happen before an op writes a unimem tensor.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "bridge/operands.h"

namespace unimem {

// Raises SharedWriteWarning for the named op. It may throw.
using SharedWriteHandler = void (*)(const std::string& op);
void set_shared_write_handler(SharedWriteHandler handler);

// Parts each tensor that the call writes from its lazy copies, and warns if a `.cpu()` result will
// see the write. It comes before any lending, since it can move bytes that another operand views.
void prepare_writes(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace unimem
