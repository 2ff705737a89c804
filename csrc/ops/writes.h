// What has to happen before an op writes a unimem tensor.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

// Raises SharedWriteWarning for the named op. It may throw.
using SharedWriteHandler = void (*)(const std::string& op);
void set_shared_write_handler(SharedWriteHandler handler);

// Parts the tensor from its lazy copies, and warns if a `.cpu()` result will see the write.
void prepare_write(const std::string& op, const at::Tensor& tensor);

}  // namespace unimem
