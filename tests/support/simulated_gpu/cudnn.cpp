// Enough of cuDNN for torch's RNNs to lay out their weights, and to count their passes.
// Handles and descriptors are opaque to torch, so no header is needed.
#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "launches.h"

namespace {

struct Handle {
  simulated::Stream stream = nullptr;
};

int count_pass(const Handle* handle, const char* name) {
  constexpr int kExecutionFailed = 5000;
  return simulated::launch_binary(handle->stream, simulated::kernel_named(name)) ? kExecutionFailed
                                                                                 : 0;
}

struct Shape {
  int type = 0;
  std::vector<int> sizes;
};

// In each layer and direction come the input's matrices, the hidden state's, and then all biases.
struct Rnn {
  int gates, directions, type, inputs, hidden, layers;

  size_t bytes(size_t elements) const {
    constexpr int kFloat = 0, kDouble = 1;
    return elements * (type == kFloat ? 4 : type == kDouble ? 8 : 2);
  }
  int width(int pass, int matrix) const {
    return matrix >= gates ? hidden : pass < directions ? inputs : directions * hidden;
  }
  size_t elements_before(int pass, int matrix) const {
    size_t total = 0;
    for (int n = 0; n < pass * 2 * gates + matrix; ++n) {
      total += hidden * width(n / (2 * gates), n % (2 * gates));
    }
    return total;
  }
  size_t bias_at(int pass, int matrix) const {
    return elements_before(layers * directions, 0) + (pass * 2 * gates + matrix) * hidden;
  }
};

}  // namespace

extern "C" {

using Any = void*;

int cudnnCreate(Handle** handle) {
  constexpr int kDeviceAllocationFailed = 4004;
  return simulated::make_handle() ? kDeviceAllocationFailed : (*handle = new Handle(), 0);
}
int cudnnSetStream(Handle* handle, simulated::Stream stream) {
  return handle->stream = stream, 0;
}
int cudnnGetStream(const Handle* handle, simulated::Stream* stream) {
  return *stream = handle->stream, 0;
}
int cudnnRNNForward(const Handle* handle) {
  return count_pass(handle, __func__);
}
int cudnnRNNBackwardData_v8(const Handle* handle) {
  return count_pass(handle, __func__);
}
int cudnnRNNBackwardWeights_v8(const Handle* handle) {
  return count_pass(handle, __func__);
}
int cudnnDropoutGetStatesSize(Any, size_t* size) {
  return *size = 1024, 0;
}

int cudnnCreateTensorDescriptor(Shape** shape) {
  return *shape = new Shape(), 0;
}
int cudnnDestroyTensorDescriptor(Shape* shape) {
  return delete shape, 0;
}
int cudnnSetTensorNdDescriptor(Shape* shape, int type, int rank, const int* sizes, const int*) {
  return *shape = {type, {sizes, sizes + rank}}, 0;
}
int cudnnGetTensorNdDescriptor(const Shape* shape, int, int* type, int* rank, int* sizes, int*) {
  *type = shape->type;
  *rank = std::copy(shape->sizes.begin(), shape->sizes.end(), sizes) - sizes;
  return 0;
}

int cudnnCreateRNNDescriptor(Rnn** rnn) {
  return *rnn = new Rnn(), 0;
}
int cudnnDestroyRNNDescriptor(Rnn* rnn) {
  return delete rnn, 0;
}
int cudnnSetRNNDescriptor_v8(Rnn* rnn, int, int cell, int, int both_ways, int, int type, int, int,
                             int inputs, int hidden, int projected, int layers, Any, uint32_t) {
  constexpr int kGates[] = {1, 1, 4, 3}, kNotSupported = 3000;  // ReLU, tanh, LSTM and GRU.
  *rnn = {kGates[cell], 1 + both_ways, type, inputs, hidden, layers};
  return projected == hidden ? 0 : kNotSupported;
}
int cudnnGetRNNWeightSpaceSize(Any, const Rnn* rnn, size_t* size) {
  return *size = rnn->bytes(rnn->bias_at(rnn->layers * rnn->directions, 0)), 0;
}
int cudnnGetRNNWeightParams(Any, const Rnn* rnn, int pass, size_t, char* weights, int matrix,
                            Shape* matrix_shape, char** matrix_at, Shape* bias_shape,
                            char** bias_at) {
  if (matrix_shape) *matrix_shape = {rnn->type, {1, rnn->hidden, rnn->width(pass, matrix)}};
  if (matrix_at) *matrix_at = weights + rnn->bytes(rnn->elements_before(pass, matrix));
  if (bias_shape) *bias_shape = {rnn->type, {1, rnn->hidden, 1}};
  if (bias_at) *bias_at = weights + rnn->bytes(rnn->bias_at(pass, matrix));
  return 0;
}
int cudnnGetRNNTempSpaceSizes(Any, Any, int, Any, size_t* work, size_t* reserve) {
  if (reserve) *reserve = 1024;
  return *work = 1024, 0;
}

}  // extern "C"
