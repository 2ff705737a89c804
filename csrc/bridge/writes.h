// What has to happen before an op writes a unimem tensor.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "bridge/operands.h"

namespace unimem {

// Parts each tensor that the call writes from its lazy copies, and warns if another tensor will
// see the write. It comes before any lending, since it can move bytes that another operand views.
void prepare_writes(const c10::OperatorHandle& op, Arguments arguments);

}  // namespace unimem
