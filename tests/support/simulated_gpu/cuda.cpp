// The part of CUDA's runtime and driver that torch and the cuda engine call, on machine.h. Any
// other call reaches NVIDIA's runtime, which finds no driver and fails.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "machine.h"

using namespace simulated;

namespace {

const size_t kMemory = [] {
  const char* mebibytes = getenv("SIMULATED_GPU_MEMORY_MIB");
  return static_cast<size_t>(mebibytes ? atoi(mebibytes) : 16384) << 20;
}();
std::atomic<size_t> memory_in_use{0};
constexpr size_t kLargestCountedOnly = 4096;  // Larger copies are skipped where nothing computes.
int the_context;
thread_local cudaError_t last_error = cudaSuccess;
thread_local int current_device = 0;
unsigned devices_with_kernels = 0;  // A bit for each.

int device_count() {
  const char* count = getenv("SIMULATED_GPU_COUNT");
  return count ? atoi(count) : 1;
}

cudaError_t status(int error = sticky_error()) {
  if (error) last_error = static_cast<cudaError_t>(error);
  return static_cast<cudaError_t>(error);
}

// An A100's limits, on any of the machines.
cudaDeviceProp properties() {
  cudaDeviceProp gpu{};
  std::strcpy(gpu.name, "Simulated GPU");
  gpu.major = 8;
  gpu.multiProcessorCount = 108;
  gpu.warpSize = 32;
  gpu.maxThreadsPerBlock = gpu.maxThreadsDim[0] = gpu.maxThreadsDim[1] = 1024;
  gpu.maxThreadsDim[2] = 64;
  gpu.maxGridSize[0] = INT32_MAX;
  gpu.maxGridSize[1] = gpu.maxGridSize[2] = UINT16_MAX;
  gpu.maxThreadsPerMultiProcessor = 2048;
  gpu.maxBlocksPerMultiProcessor = 32;
  gpu.regsPerBlock = gpu.regsPerMultiprocessor = 1 << 16;
  gpu.sharedMemPerBlock = 48 << 10;
  gpu.sharedMemPerBlockOptin = 163 << 10;
  gpu.sharedMemPerMultiprocessor = 164 << 10;
  gpu.l2CacheSize = 40 << 20;
  gpu.totalGlobalMem = kMemory;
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
      {cudaDevAttrHostRegisterSupported, gpu.hostRegisterSupported},
      {cudaDevAttrPageableMemoryAccess, gpu.pageableMemoryAccess},
      {cudaDevAttrPageableMemoryAccessUsesHostPageTables, gpu.pageableMemoryAccess},
  };
  for (const auto& [name, value] : known) {
    if (name == which) return static_cast<int>(value);
  }
  return 0;
}

// Where values count, a kernel that kernels.cpp has not replaced must not pass for done.
cudaError_t launch() {
  if (computes()) return status(cudaErrorNoKernelImageForDevice);
  count(kKernels);
  devices_with_kernels |= 1 << current_device;
  submit(nullptr);
  return status();
}

cudaError_t allocate(Memory kind, void** address, size_t size) {
  *address = mmap(nullptr, ++size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (*address == MAP_FAILED) return status(cudaErrorMemoryAllocation);
  add_range({kind, static_cast<char*>(*address), size});
  return status();
}

cudaError_t release(Memory kind, void* address) {
  if (!address) return status();
  const int error = wait_until(submitted());
  munmap(address, remove_range(kind, address));
  return status(error);
}

struct Event {
  uint64_t position = 0;
  bool is_on_another_stream = false;
  double milliseconds = 0;
};

Event& event_of(cudaEvent_t handle) {
  return *reinterpret_cast<Event*>(handle);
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

}  // namespace

extern "C" {

// ---- The device
unsigned simulated_gpu_devices_with_kernels() {
  return devices_with_kernels;
}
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

// ---- Kernels
void** __cudaRegisterFatBinary(void*) {
  return reinterpret_cast<void**>(&the_context);
}
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  return answer(kernel, stub);
}
cudaError_t __cudaLaunchKernel() {
  return launch();
}
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return launch();
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) {
  return launch();
}
int simulated_gpu_launch() {
  return launch();
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->numRegs = 40;
  kernel->binaryVersion = kernel->ptxVersion = 80;
  return answer(&kernel->maxThreadsPerBlock, 1024);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 4);
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return driver_answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS                ? 40
                              : which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
                                                                                 : 0);
}
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char*) {
  return driver_answer(kernel, static_cast<void*>(&the_context));
}
CUresult cuModuleLoad(CUmodule* module, const char*) {
  return cuModuleLoadData(module, nullptr);
}
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return driver_answer(module, static_cast<void*>(&the_context));
}

// ---- Streams and events
cudaError_t cudaDeviceSynchronize() {
  if (captured_stream()) return status(cudaErrorStreamCaptureUnsupported);
  wait_for_other_streams();
  return status(wait_until(submitted()));
}
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (stream) return cudaDeviceSynchronize();
  return status(wait_until(submitted()));
}
cudaError_t cudaStreamQuery(cudaStream_t) {
  return poll(submitted()) ? status() : cudaErrorNotReady;
}
cudaError_t cudaDeviceGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  return answer(highest, -5);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return answer(stream, static_cast<void*>(new char));
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return answer(event, static_cast<void*>(new Event()));
}
cudaError_t cudaEventCreate(cudaEvent_t* event) {
  return cudaEventCreateWithFlags(event, 0);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  if (stream) other_streams_wait_for(event_of(event).position);
  if (!stream && event_of(event).is_on_another_stream) wait_for_other_streams();
  return status();
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event_of(event).is_on_another_stream = stream;
  event_of(event).milliseconds = milliseconds_of_work();
  submit(nullptr);
  event_of(event).position = submitted();
  return status();
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return poll(event_of(event).position) ? status() : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return status(wait_until(event_of(event).position));
}
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!poll(std::max(event_of(start).position, event_of(end).position))) return cudaErrorNotReady;
  return answer(milliseconds, event_of(end).milliseconds - event_of(start).milliseconds);
}

// ---- Memory
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return answer(free, (*total = kMemory) - memory_in_use);
}
cudaError_t cudaMalloc(void** address, size_t size) {
  if (size > kMemory - memory_in_use) return status(cudaErrorMemoryAllocation);
  const cudaError_t error = allocate(Memory::Device, address, size);
  if (error) return error;
  memory_in_use += size;
  return answer(address, device_address(*address));
}
cudaError_t cudaFree(void* address) {
  const Range range = range_at(address);
  if (range.kind == Memory::Device) memory_in_use -= range.size - 1;  // allocate() adds one.
  return release(Memory::Device, range.host);
}
cudaError_t cudaHostAlloc(void** address, size_t size, unsigned) {
  return allocate(Memory::Pinned, address, size);
}
cudaError_t cudaFreeHost(void* address) {
  return release(Memory::Pinned, address);
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* address) {
  const Memory kind = range_at(address).kind;
  *found = {};
  found->devicePointer = device_address(address);
  return answer(&found->type, kind == Memory::Pageable ? cudaMemoryTypeUnregistered
                              : kind == Memory::Device ? cudaMemoryTypeDevice
                                                       : cudaMemoryTypeHost);
}

// A pageable source is read at once, and a pageable target is written before the call returns. A
// copy within the host's memory is synchronous.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  count_copy(to, from, size);
  if (range_at(to).kind != Memory::Device && range_at(from).kind != Memory::Device) {
    wait_until(submitted());
  }
  if (kind == cudaMemcpyDeviceToDevice) count(kKernels);  // It is a launch like any other.
  if (!computes() && stream && range_at(from).kind == Memory::Registered) {
    return submit_upload_beside(size, nullptr, nullptr), status();
  }
  if (!computes() && size > kLargestCountedOnly) return submit(nullptr), status();
  const bool from_host = kind == cudaMemcpyHostToDevice, to_host = kind == cudaMemcpyDeviceToHost;
  const auto* bytes = static_cast<const char*>(from);
  const size_t early = from_host && range_at(from).kind == Memory::Pageable ? size : 0;
  submit_on(stream, [=, read = std::vector(bytes, bytes + early)] {
    void* target = to_host ? to : reach(to, size);
    const void* source = early ? read.data() : from_host ? from : reach(from, size);
    if (!target || !source) return kIllegalAddress;
    std::memmove(target, source, size);
    return 0;
  });
  while (to_host && range_at(to).kind == Memory::Pageable && !poll(submitted())) continue;
  return status();
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaDeviceSynchronize();
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) {
  count(kKernels);
  submit_on(stream, [=] {
    void* target = reach(to, size);
    if (target && (computes() || size <= kLargestCountedOnly)) std::memset(target, value, size);
    return target ? 0 : kIllegalAddress;
  });
  return status();
}

// Pinning makes the pages resident, and fails on those that cannot be written. Where nothing
// computes, the first page stands for all, so that a large model needs no memory.
CUresult cuMemHostRegister(void* base, size_t size, unsigned) {
  constexpr int kPopulateWrite = 23;
  const size_t lead = reinterpret_cast<uintptr_t>(base) % getpagesize();
  if (madvise(static_cast<char*>(base) - lead, lead + (computes() ? size : 1), kPopulateWrite) !=
      0) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  if (!add_range({Memory::Registered, static_cast<char*>(base), size})) {
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  }
  count(kRegistrations);
  return CUDA_SUCCESS;
}
// It does not wait: a queued kernel that needs the range will fault.
CUresult cuMemHostUnregister(void* base) {
  count(kUnregistrations);
  return remove_range(Memory::Registered, base) ? CUDA_SUCCESS
                                                : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}
CUresult cuMemHostGetDevicePointer(CUdeviceptr* device, void* host, unsigned) {
  if (range_at(host).kind == Memory::Pageable) return CUDA_ERROR_INVALID_VALUE;
  return driver_answer(device, reinterpret_cast<uintptr_t>(device_address(host)));
}
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr address) {
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) {
    if (!reach(reinterpret_cast<void*>(address), 0)) return CUDA_ERROR_INVALID_VALUE;
    return driver_answer(static_cast<CUdeviceptr*>(value), address);
  }
  const Range range = range_at(reinterpret_cast<void*>(address));
  const bool size = which == CU_POINTER_ATTRIBUTE_RANGE_SIZE;
  if (range.kind == Memory::Pageable || (!size && which != CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  const auto start = reinterpret_cast<uintptr_t>(device_address(range.host));
  return driver_answer(static_cast<size_t*>(value), size ? range.size : start);
}

}  // extern "C"
