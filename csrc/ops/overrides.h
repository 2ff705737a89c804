// The ops to which the user has given a kernel of their own for the device. Our routes would pass
// such a kernel by, so they ask here first.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <string>

namespace unimem {

// Call it once all of our own kernels are registered.
void note_our_kernels();

bool has_kernel_from_the_import(const c10::OperatorHandle& op);
// For the op's latest kernel for the device, if that is ours but newer. Returns what forgets it.
std::function<void()> note_our_late_kernel(const c10::OperatorHandle& op);

// As "aten::add.Tensor".
std::set<std::string> overridden_ops();

// Whether that holds for the op, or for any overload of one of these.
bool is_overridden(const c10::OperatorHandle& op);
bool is_any_overridden(c10::ArrayRef<std::string_view> names);

// Runs the user's kernel, with autograd still on. False, with nothing done, if there is none.
bool try_override(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace unimem
