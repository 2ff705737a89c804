// Tensor.to: decides between a retag and a copy.
#pragma once

#include <ATen/core/Tensor.h>

#include "base/flags.h"

namespace unimem {

// If it is set, this thread's moves follow it and not the flag.
inline thread_local std::optional<Transfer> forced_transfer;

void register_moves();

// Moves of whole storages, which bypass the dispatcher.

// A CPU storage's native move, or else its copy.
c10::Storage move_storage_to_stock_gpu(const c10::Storage& storage, c10::Device gpu,
                                       bool non_blocking);

// A storage on the CPU or on a unimem device that shares the bytes.
c10::Storage share_storage(c10::Storage storage, c10::Device device);

// A CPU storage over the same bytes, which must only be read. It is no copy in any transfer mode.
c10::Storage storage_to_read(c10::Storage storage);

}  // namespace unimem
