// How CUDA's runtime and driver answer.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "queues.h"

namespace simulated {

inline thread_local cudaError_t last_error = cudaSuccess;

inline cudaError_t status(int error = 0) {
  if (!error) error = sticky_error();
  if (error) last_error = static_cast<cudaError_t>(error);
  return static_cast<cudaError_t>(error);
}

template <typename Target, typename Value>
cudaError_t answer(Target* target, const Value& value) {
  *target = static_cast<Target>(value);
  return cudaSuccess;
}

template <typename Target, typename Value>
CUresult driver_answer(Target* target, const Value& value) {
  return static_cast<CUresult>(answer(target, value));
}

}  // namespace simulated
