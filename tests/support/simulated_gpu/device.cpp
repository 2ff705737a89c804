// What CUDA's runtime and driver say of the GPU. A call that no file here has reaches NVIDIA's
// runtime, which finds no driver and fails.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "launches.h"
#include "machine.h"
#include "status.h"

using namespace simulated;

namespace {

int the_context;

int device_count() {
  const char* count = getenv("SIMULATED_GPU_COUNT");
  return count ? atoi(count) : 1;
}

// An A100's limits, or an H100's.
cudaDeviceProp properties() {
  cudaDeviceProp gpu{};
  std::strcpy(gpu.name, "Simulated GPU");
  gpu.major = is_hopper() ? 9 : 8;
  gpu.multiProcessorCount = is_hopper() ? 132 : 108;
  gpu.warpSize = 32;
  gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
  gpu.maxThreadsDim[2] = 64;
  gpu.maxGridSize[0] = INT32_MAX;
  gpu.maxGridSize[1] = gpu.maxGridSize[2] = UINT16_MAX;
  gpu.maxThreadsPerMultiProcessor = 2048;
  gpu.maxBlocksPerMultiProcessor = 32;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 1 << 16;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.sharedMemPerBlockOptin = (is_hopper() ? 227 : 163) << 10;
  gpu.sharedMemPerMultiprocessor = (is_hopper() ? 228 : 164) << 10;
  gpu.l2CacheSize = 40 << 20;
  gpu.totalGlobalMem = total_memory();
  gpu.integrated = !is_discrete();
  gpu.canMapHostMemory = gpu.unifiedAddressing = gpu.hostRegisterSupported = 1;
  gpu.pageableMemoryAccess = gpu.pageableMemoryAccessUsesHostPageTables = is_coherent();
  return gpu;
}

int attribute(cudaDeviceAttr which) {
  static const cudaDeviceProp gpu = properties();
  const std::pair<cudaDeviceAttr, size_t> known[] = {
      {cudaDevAttrComputeCapabilityMajor, gpu.major},
      {cudaDevAttrMultiProcessorCount, gpu.multiProcessorCount},
      {cudaDevAttrWarpSize, gpu.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, gpu.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, gpu.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, gpu.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, gpu.maxGridSize[1]},
      {cudaDevAttrMaxSharedMemoryPerBlock, gpu.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, gpu.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, gpu.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxRegistersPerBlock, gpu.regsPerBlock},
      {cudaDevAttrClockRate, 1410000},
      {cudaDevAttrMemoryClockRate, 1215000},
      {cudaDevAttrGlobalMemoryBusWidth, 5120},
      {cudaDevAttrIntegrated, gpu.integrated},
      {cudaDevAttrCanMapHostMemory, gpu.canMapHostMemory},
      {cudaDevAttrCanUseHostPointerForRegisteredMem, is_coherent() || is_hopper()},
      {cudaDevAttrHostRegisterSupported, gpu.hostRegisterSupported},
      {cudaDevAttrPageableMemoryAccess, gpu.pageableMemoryAccess},
      {cudaDevAttrPageableMemoryAccessUsesHostPageTables, gpu.pageableMemoryAccess},
  };
  for (const auto& [name, value] : known) {
    if (name == which) return static_cast<int>(value);
  }
  return 0;
}

}  // namespace

extern "C" {

cudaError_t cudaGetDeviceCount(int* devices) {
  return answer(devices, device_count());
}
cudaError_t cudaGetDevice(int* device) {
  return answer(device, current_device);
}
cudaError_t cudaSetDevice(int device) {
  if (device >= device_count()) return status(cudaErrorInvalidDevice);
  current_device = device;
  return status();
}
cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, CUDA_VERSION);
}
cudaError_t cudaRuntimeGetVersion(int* version) {
  return answer(version, CUDA_VERSION);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* gpu, int) {
  return answer(gpu, properties());
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, attribute(which));
}
cudaError_t cudaPeekAtLastError() {
  return sticky_error() ? status() : last_error;
}
cudaError_t cudaGetLastError() {
  const cudaError_t error = cudaPeekAtLastError();
  last_error = cudaSuccess;
  return error;
}
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** entry, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
  *entry = dlsym(RTLD_DEFAULT, name);
  return answer(found, *entry ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}
// NVRTC, which compiles some of torch's kernels, asks for the driver's private functions.
CUresult cuGetExportTable(const void**, const CUuuid*) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
CUresult cuDriverGetVersion(int* version) {
  return driver_answer(version, CUDA_VERSION);
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return driver_answer(device, ordinal);
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return driver_answer(value, attribute(static_cast<cudaDeviceAttr>(which)));
}
CUresult cuCtxGetCurrent(CUcontext* context) {
  return driver_answer(context, static_cast<void*>(&the_context));
}
CUresult cuCtxGetDevice(CUdevice* device) {
  return driver_answer(device, current_device);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  return cuCtxGetCurrent(context);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* on) {
  return driver_answer(on, 1);
}

}  // extern "C"
