// Which calls a GPU engine takes.
//
// Note [Size is no reason to stay]
// An op on the cpu engine first waits for the GPU, and the GPU then idles until the next launch.
// That costs more than any small kernel, and asking whether the GPU is idle costs as much as a
// launch. So an op that the GPU can run goes there, however small.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "bridge/arguments.h"
#include "engines/engine.h"

namespace unimem {

bool has_composite_kernel(const c10::OperatorHandle& op);

bool is_view(const c10::OperatorHandle& op);

bool has_kernel(const Engine& engine, const c10::OperatorHandle& op);

// Whether this call draws random numbers. Attention and RNNs do only with dropout.
bool draws_random_numbers(const c10::FunctionSchema& schema, Arguments arguments);

// Whether the engine's kernel is given this CPU operand as it is, as on the stock device.
bool is_passed_as_it_is(const c10::Argument& argument, const at::Tensor& operand);

// Throws if the op has a kernel for some GPU, and none that the cpu engine could run.
void refuse_kernel_of_another_engine(const c10::OperatorHandle& op);

// Why this call has to run on the cpu engine, or empty if it need not.
std::string reason_to_stay(const Engine& engine, const c10::OperatorHandle& op, const Plan& plan,
                           c10::DispatchKeySet keys, Arguments arguments);

// Whether the engine's kernel, which threw `refusal`, gets a second try, in which no scratch is
// refused. If the driver was short of memory, it has been given some by then.
bool prepare_second_try(Engine& engine, const c10::OperatorHandle& op, const Plan& plan,
                        Arguments arguments, std::exception_ptr refusal);

// Why the cpu engine takes over from a kernel that threw `refusal`. Throws that if it must not.
std::string reason_after_refusal(const c10::OperatorHandle& op, const Plan& plan,
                                 Arguments arguments, std::exception_ptr refusal);

}  // namespace unimem
