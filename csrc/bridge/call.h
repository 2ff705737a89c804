// One call of an op on one engine: lend the operands, run torch's kernel, adopt the results.
#pragma once

#include "bridge/plan.h"

namespace unimem {

struct Call {
  const c10::OperatorHandle& op;
  const Plan& plan;
  c10::DispatchKeySet keys;
  torch::jit::Stack& stack;
  c10::Device device;                // Where results go.
  bool passes_cpu_operands = false;  // As they are, to a GPU's kernel that takes them.
  bool may_refuse_scratch = true;
};

// Replaces the arguments on the stack by the results. A null `engine` is the cpu engine. If a GPU's
// kernel throws, the stack stays as it was and the exception is returned.
std::exception_ptr run_on(Engine* engine, const Call& call);

}  // namespace unimem
