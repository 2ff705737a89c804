// Device tensors whose address a redirected program has, and the arrays of other GPU libraries.
//
// Note [A given address lasts]
// A program that takes the device for CUDA takes data_ptr() for an address on the GPU. It may
// launch a kernel on it at any later time, unseen. So the storage first gets bytes of its own where
// kernels reach them, and keeps those for its life: it is not evicted, a move from it copies, and a
// capture leaves it in place. Meanwhile no wait is skipped. An op on the CPU takes the values to
// the host, and they go back when it ends.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

class Engine;

// The active engine if it is the CUDA GPU that the program takes the device for, or else null.
Engine* engine_meant_by_the_program();

// The GPU's address of the storage's first byte.
void* give_address(Engine& engine, const c10::Storage& storage);
bool has_given_address(const c10::Storage& storage);

// A tensor of the engine's device at that address. It keeps the storage alive.
at::Tensor alias_at_given_address(Engine& engine, const at::Tensor& tensor);

// A device tensor over the bytes of a `native` one, which another library may go on using.
at::Tensor adopt_foreign(Engine& engine, const at::Tensor& native);

}  // namespace unimem
