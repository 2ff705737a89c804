// Attention takes the GPU's fused kernels also where the compiler traces it. Its tensors then have
// no bytes, and perhaps symbolic sizes, so they cannot be disguised.
#pragma once

#include <ATen/SDPBackend.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace unimem {

class Engine;

// A tensor of the engine's device with no bytes: all that a choice of attention's kernel looks at.
at::Tensor shape_on(const Engine& engine, const at::Tensor& traced);

// Empty unless the compiler is tracing for a GPU engine.
std::optional<at::SDPBackend> gpus_choice_when_traced(const at::Tensor& query,
                                                      const at::Tensor& key,
                                                      const at::Tensor& value,
                                                      const std::optional<at::Tensor>& mask,
                                                      double dropout_p, bool is_causal,
                                                      std::optional<double> scale, bool enable_gqa);

// torch's composite would take that choice for the CPU's flash kernel. False, with nothing done,
// for any other op or choice.
bool try_traced_flash_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack);

}  // namespace unimem
