// What torch does around _cudnn_rnn for CUDA tensors only: nn.RNN puts the weights in one buffer,
// and autocast casts the operands.
#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

namespace unimem {

// Does both to a call's arguments. Weights that the device alone holds move into the buffer for
// good. Any others are copied there for this call. The audit counts either.
void prepare_cudnn_rnn(const c10::FunctionSchema& schema, c10::IValue* arguments);

}  // namespace unimem
