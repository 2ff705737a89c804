// CUDA graphs. A replay submits the captured jobs again, with the addresses that they had.
#include <cuda_runtime_api.h>

#include <vector>

#include "machine.h"

using namespace simulated;

namespace {

struct Graph {
  std::vector<std::function<int()>> jobs;
  int64_t kernels;
};

Graph* capturing = nullptr;
const void* capturing_stream = nullptr;
unsigned long long captures = 0;

}  // namespace

const void* simulated::captured_stream() {
  return capturing_stream;
}

void simulated::submit_on(const void* stream, std::function<int()> job) {
  capturing&& stream == capturing_stream ? capturing->jobs.push_back(std::move(job))
                                         : submit(std::move(job));
}

extern "C" {

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  if (!stream || capturing) return cudaErrorStreamCaptureUnsupported;
  capturing = new Graph{{}, count_of(kKernels)};
  capturing_stream = stream;
  ++captures;
  return cudaSuccess;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  if (!capturing || stream != capturing_stream) return cudaErrorStreamCaptureUnmatched;
  capturing->kernels = count_of(kKernels) - capturing->kernels;
  count(kKernels, -capturing->kernels);
  *graph = reinterpret_cast<cudaGraph_t>(capturing);
  capturing = nullptr, capturing_stream = nullptr;
  return cudaSuccess;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_active = capturing && stream == capturing_stream;
  *status = is_active ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* number, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  if (number) *number = captures;
  if (graph) *graph = reinterpret_cast<cudaGraph_t>(capturing);
  return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* nodes) {
  return *nodes = reinterpret_cast<Graph*>(graph)->kernels, cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* instance, cudaGraph_t graph,
                                          unsigned long long) {
  *instance = reinterpret_cast<cudaGraphExec_t>(new Graph(*reinterpret_cast<Graph*>(graph)));
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t instance, cudaStream_t) {
  const Graph& graph = *reinterpret_cast<Graph*>(instance);
  count(kKernels, graph.kernels), count(kGraphLaunches);
  submit(nullptr);
  for (const auto& job : graph.jobs) submit(job);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return delete reinterpret_cast<Graph*>(graph), cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t instance) {
  return delete reinterpret_cast<Graph*>(instance), cudaSuccess;
}

}  // extern "C"
