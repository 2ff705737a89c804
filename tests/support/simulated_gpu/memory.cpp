// CUDA's allocations and registrations.
#include <sys/mman.h>
#include <unistd.h>

#include "graphs.h"
#include "machine.h"
#include "status.h"

using namespace simulated;

namespace {

cudaError_t allocate(Memory kind, void** address, size_t size) {
  if (const int error = allow_unsafe_call()) return status(error);
  if (kind == Memory::Device && !take_memory(size)) return status(kOutOfMemory);
  void* host = mmap(nullptr, ++size, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (host == MAP_FAILED) return status(kOutOfMemory);
  add_range({kind, static_cast<char*>(host), size});
  *address = device_address(host);
  return status();
}

cudaError_t release(Memory kind, void* address) {
  if (!address) return status();
  if (const int error = allow_unsafe_call()) return status(error);
  count(kWaits), run_until(end_of_all());
  const size_t size = remove_range(kind, host_address(address));
  if (size == 0) return status(kInvalidValue);
  if (kind == Memory::Device) give_memory_back(size - 1);  // allocate() adds one.
  munmap(host_address(address), size);
  return status();
}

}  // namespace

extern "C" {

// An integrated GPU's driver may fail here, or take the system's page cache for used memory.
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (is_set("SIMULATED_GPU_FREE_MEMORY", "unknown")) return status(cudaErrorNotSupported);
  *total = total_memory();
  return answer(free, free_memory() / (is_set("SIMULATED_GPU_FREE_MEMORY", "tenth") ? 10 : 1));
}
cudaError_t cudaMalloc(void** address, size_t size) {
  return allocate(Memory::Device, address, size);
}
cudaError_t cudaFree(void* address) {
  return release(Memory::Device, address);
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

// Pinning makes the pages resident, and fails on those that cannot be written. Where nothing
// computes, the first page stands for all, so that a large model needs no memory.
CUresult cuMemHostRegister(void* base, size_t size, unsigned) {
  if (const int error = allow_unsafe_call()) return static_cast<CUresult>(error);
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
// AMD's driver waits here, and NVIDIA's promises nothing. So it counts as a wait, and yet a queued
// kernel that needs the range will fault.
CUresult cuMemHostUnregister(void* base) {
  if (const int error = allow_unsafe_call()) return static_cast<CUresult>(error);
  count(kUnregistrations), count(kWaits);
  return remove_range(Memory::Registered, base) ? CUDA_SUCCESS
                                                : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}
cudaError_t cudaHostRegister(void* base, size_t size, unsigned flags) {
  return status(cuMemHostRegister(base, size, flags));
}
cudaError_t cudaHostUnregister(void* base) {
  return status(cuMemHostUnregister(base));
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
