// The moves that copy no bytes, with their autograd.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

class Engine;

// Whether a tracer or a transform is at work on this thread.
bool is_being_traced();

// Whether `tensor`, and its tangent if it has one, can be retagged now. A tracer or a transform
// must see a `_to_copy` instead.
bool can_retag(const at::Tensor& tensor);

// Whether autograd would record a move of the tensor, in either mode.
bool records_gradient(const at::Tensor& tensor);

// `source`'s bytes on `device`, as detach() would give them. With `non_blocking`, the caller
// promises to synchronize before the host looks at them.
at::Tensor sharing_move(const at::Tensor& source, c10::Device device, bool non_blocking = false);

struct LazyMove {
  at::Tensor result;
  const char* refusal = nullptr;  // Why there is none.
};

// What a copy to `device` would give, with the bytes copied at the first write to either side.
// `source` is contiguous in `format`, unless that is Preserve.
LazyMove lazy_move(const at::Tensor& source, c10::Device device, bool non_blocking = false,
                   at::MemoryFormat format = at::MemoryFormat::Preserve);

// The same for a CPU `source` and the engine's own device. See native/move.h.
LazyMove native_move(const at::Tensor& source, Engine& engine, at::MemoryFormat format,
                     bool may_have_offset);

// The stock copy of a mapped file's tensor, in pieces. Undefined unless it is a copy of plain
// bytes.
at::Tensor copy_from_file(const at::Tensor& source, Engine& engine, at::MemoryFormat format);

// A CPU tensor over `source`'s bytes, for our own code that only reads it. Gradients flow back, and
// it has the source's version counter, so autograd notices a later write.
at::Tensor view_to_read(const at::Tensor& source);

}  // namespace unimem
