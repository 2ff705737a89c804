// A move that changes the device tag and nothing else, with its autograd.
#pragma once

#include <ATen/core/Tensor.h>

namespace unimem {

// Whether a tracer or a transform is at work on this thread.
bool is_being_traced();

// Whether `tensor`, and its tangent if it has one, can be retagged now. A tracer or a transform
// must see a `_to_copy` instead.
bool can_retag(const at::Tensor& tensor);

// `source`'s bytes on `device`. To autograd it is a view. With `non_blocking`, the caller promises
// to synchronize before the host looks at them.
at::Tensor retag(const at::Tensor& source, c10::Device device, bool non_blocking = false);

// `source`'s values on `device`, copied at the first write to either. To autograd it is a copy.
at::Tensor retag_as_cow(const at::Tensor& source, c10::Device device);

}  // namespace unimem
