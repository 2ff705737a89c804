// What an op's operands are, and which mixes of devices it accepts.
#pragma once

#include <ATen/core/function_schema.h>

#include "tensor/loan.h"

namespace unimem {

using Arguments = c10::ArrayRef<c10::IValue>;

// Whether other devices also take this argument from the CPU.
bool belongs_on_host(const c10::Argument& argument);

// A returned operand stays where it is: `cpu.copy_(u)` is still the CPU tensor.
inline bool is_operand(const c10::Argument& result) {
  return result.alias_info() && result.alias_info()->isWrite();
}

inline Loan::Term term_for(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::") ? Loan::Term::TorchKernel : Loan::Term::OtherKernel;
}

// Whether this call writes its argument number `position`.
bool is_written(const c10::FunctionSchema& schema, Arguments arguments, size_t position);

// Checks a call in which some operand is not on `device`, and throws if it must not run. If a CPU
// operand would need a gradient should the op have a differentiable result, returns its name.
std::optional<std::string> check_mixed_devices(const c10::FunctionSchema& schema,
                                               Arguments arguments, c10::Device device);

// For strict_devices: throws if a generator or a storage is not on the kind of `device`.
void refuse_other_generators_and_storages(const c10::FunctionSchema& schema, Arguments arguments,
                                          c10::Device device);

bool is_differentiable(const at::Tensor& tensor);

[[noreturn]] void refuse_cpu_gradient(const c10::FunctionSchema& schema,
                                      const std::string& operand);

}  // namespace unimem
