// Calls whose arguments mean nothing to the simulated GPU: cuBLAS, cuDNN, and the loading of
// kernels.
#include <cstddef>

#define SUCCEEDS(name) \
  int name() {         \
    return 0;          \
  }
#define IS_A_KERNEL(name)          \
  int name() {                     \
    return simulated_gpu_launch(); \
  }

extern "C" {

int simulated_gpu_launch();

SUCCEEDS(__cudaRegisterFatBinaryEnd)
SUCCEEDS(__cudaUnregisterFatBinary)
SUCCEEDS(__cudaRegisterFunction)
SUCCEEDS(__cudaRegisterVar)
SUCCEEDS(__cudaRegisterManagedVar)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)
SUCCEEDS(cuInit)
SUCCEEDS(cuCtxPushCurrent_v2)
SUCCEEDS(cuCtxPopCurrent_v2)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuPointerGetAttributes)
SUCCEEDS(cublasDestroy_v2)
SUCCEEDS(cublasSetStream_v2)
SUCCEEDS(cublasSetWorkspace_v2)
SUCCEEDS(cublasSetMathMode)
SUCCEEDS(cublasGetPointerMode_v2)
SUCCEEDS(cublasSetPointerMode_v2)
SUCCEEDS(cublasLtDestroy)
SUCCEEDS(cublasLtMatmulDescCreate)
SUCCEEDS(cublasLtMatmulDescDestroy)
SUCCEEDS(cublasLtMatmulDescSetAttribute)
SUCCEEDS(cublasLtMatrixLayoutCreate)
SUCCEEDS(cublasLtMatrixLayoutDestroy)
SUCCEEDS(cublasLtMatrixLayoutSetAttribute)
SUCCEEDS(cublasLtMatmulPreferenceCreate)
SUCCEEDS(cublasLtMatmulPreferenceDestroy)
SUCCEEDS(cublasLtMatmulPreferenceSetAttribute)
SUCCEEDS(cudnnSetStream)
SUCCEEDS(cudnnGetStream)
SUCCEEDS(cudnnCreateDropoutDescriptor)
SUCCEEDS(cudnnDestroyDropoutDescriptor)
SUCCEEDS(cudnnSetDropoutDescriptor)
SUCCEEDS(cudnnRestoreDropoutDescriptor)
SUCCEEDS(cudnnCreateRNNDataDescriptor)
SUCCEEDS(cudnnDestroyRNNDataDescriptor)
SUCCEEDS(cudnnSetRNNDataDescriptor)

IS_A_KERNEL(cuLaunchKernel)
IS_A_KERNEL(cuLaunchKernelEx)
IS_A_KERNEL(cudnnRNNForward)
IS_A_KERNEL(cudnnRNNBackwardData_v8)
IS_A_KERNEL(cudnnRNNBackwardWeights_v8)
IS_A_KERNEL(cublasLtMatmul)
IS_A_KERNEL(cublasGemmEx)
IS_A_KERNEL(cublasGemmStridedBatchedEx)
IS_A_KERNEL(cublasSgemmEx)
IS_A_KERNEL(cublasSgemm_v2)
IS_A_KERNEL(cublasDgemm_v2)
IS_A_KERNEL(cublasSgemmStridedBatched)
IS_A_KERNEL(cublasDgemmStridedBatched)
IS_A_KERNEL(cublasSgemv_v2)
IS_A_KERNEL(cublasDgemv_v2)
IS_A_KERNEL(cublasSdot_v2)
IS_A_KERNEL(cublasDdot_v2)
IS_A_KERNEL(cublasDotEx)

int cublasCreate_v2(char** handle) {
  return *handle = new char, 0;
}
int cublasLtCreate(char** handle) {
  return cublasCreate_v2(handle);
}
int cublasGetMathMode(void*, int* mode) {
  return *mode = 0;
}

using Any = void*;
int cublasLtMatmulAlgoGetHeuristic(Any, Any, Any, Any, Any, Any, Any, int wanted, Any, int* given) {
  return *given = wanted, 0;
}

}  // extern "C"
