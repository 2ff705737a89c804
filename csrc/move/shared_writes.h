// SharedWriteWarning, for tensors. storage/watchers.h has how a write is noticed.
#pragma once

#include <ATen/core/Tensor.h>

#include <string>

#include "storage/shared_bytes.h"
#include "storage/watchers.h"

namespace unimem {

// Raises the warning for the named op. It may throw.
using SharedWriteHandler = void (*)(std::string_view op, Witness witness);
void set_shared_write_handler(SharedWriteHandler handler);

// For the result of a move that shares.
void watch_move(const at::Tensor& source, const at::Tensor& result);

// Call these before `op` reads or writes a unimem tensor, with no lock held.
void warn_of_host_write(std::string_view op, const at::Tensor& tensor);
void warn_of_device_write(std::string_view op, const at::Tensor& tensor);

}  // namespace unimem
