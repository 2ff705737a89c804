// cuBLAS, for counting mode. It chooses a kernel by the alignment of the operands, up to 16 bytes,
// so that is a part of each kernel's name here.
#include <algorithm>
#include <cstdarg>
#include <cstdint>
#include <cstring>

#include "launches.h"

using namespace simulated;

namespace {

constexpr int kAllocationFailed = 3, kExecutionFailed = 13;

struct Handle {
  Stream stream = nullptr;
};

struct Description {
  uintptr_t bias = 0;
};

int multiply(const std::string& name, Stream stream, uintptr_t addresses) {
  const uintptr_t alignment = uintptr_t{1} << __builtin_ctzl(addresses | 16);
  const int error =
      launch_binary(stream, kernel_named(name + "_align" + std::to_string(alignment)));
  return error ? kExecutionFailed : 0;
}

// Each argument fills one word. Those at `operands` are addresses, and the handle is number 0.
uintptr_t addresses_in(va_list arguments, std::initializer_list<int> operands) {
  uintptr_t addresses = 0;
  for (int position = 1; position <= std::max(operands); ++position) {
    const auto word = va_arg(arguments, uintptr_t);
    if (std::ranges::count(operands, position)) addresses |= word;
  }
  return addresses;
}

}  // namespace

#define MULTIPLIES(name, ...)                                           \
  int name(const Handle* handle, ...) {                                 \
    va_list arguments;                                                  \
    va_start(arguments, handle);                                        \
    const uintptr_t addresses = addresses_in(arguments, {__VA_ARGS__}); \
    va_end(arguments);                                                  \
    return multiply(#name, handle->stream, addresses);                  \
  }

extern "C" {

using Any = const void*;

int cublasCreate_v2(Handle** handle) {
  return make_handle() ? kAllocationFailed : (*handle = new Handle(), 0);
}
int cublasSetStream_v2(Handle* handle, Stream stream) {
  return handle->stream = stream, 0;
}
int cublasGetMathMode(Any, int* mode) {
  return *mode = 0;
}

MULTIPLIES(cublasGemmEx, 7, 10, 14)
MULTIPLIES(cublasGemmStridedBatchedEx, 7, 11, 16)
MULTIPLIES(cublasSgemmEx, 7, 10, 14)
MULTIPLIES(cublasSgemm_v2, 7, 9, 12)
MULTIPLIES(cublasDgemm_v2, 7, 9, 12)
MULTIPLIES(cublasSgemmStridedBatched, 7, 10, 14)
MULTIPLIES(cublasDgemmStridedBatched, 7, 10, 14)
MULTIPLIES(cublasSgemv_v2, 5, 7, 10)
MULTIPLIES(cublasDgemv_v2, 5, 7, 10)
MULTIPLIES(cublasSdot_v2, 2, 4)
MULTIPLIES(cublasDdot_v2, 2, 4)
MULTIPLIES(cublasDotEx, 2, 5)

int cublasLtCreate(Handle** handle) {
  return cublasCreate_v2(handle);
}
int cublasLtMatmulDescCreate(Description** description) {
  return *description = new Description(), 0;
}
int cublasLtMatmulDescDestroy(Description* description) {
  return delete description, 0;
}
int cublasLtMatmulDescSetAttribute(Description* description, int which, Any value) {
  constexpr int kBiasPointer = 8;
  if (which == kBiasPointer) std::memcpy(&description->bias, value, sizeof(uintptr_t));
  return 0;
}
int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int wanted, Any, int* given) {
  return *given = wanted, 0;
}
int cublasLtMatmul(Any, const Description* description, Any, uintptr_t a, Any, uintptr_t b, Any,
                   Any, uintptr_t c, Any, uintptr_t d, Any, Any, Any, size_t, Stream stream) {
  return multiply(__func__, stream, a | b | c | d | description->bias);
}

}  // extern "C"
