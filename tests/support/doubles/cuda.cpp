// libcuda. The real header supplies every name, signature and number.
#include <cuda.h>

#include "double.h"

namespace {

constexpr uintptr_t kShift = uintptr_t{1} << 50;  // The device's address is not the host's.
const auto primary = reinterpret_cast<CUcontext>(0x1000);
thread_local int pushed = 0;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

bool has_context() {
  require(capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED, "memory calls end no capture");
  return require(pushed > 0, "memory calls have a current context");
}

}  // namespace

CUresult cuInit(unsigned flags) {
  require(flags == 0, "cuInit takes 0");
  return settings["no_device"] ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult, const char** words) {
  *words = "no CUDA-capable device is detected";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = 13000;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 7;
  return ordinal == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  require(device == 7, "attributes are asked of a device, not of an ordinal");
  const std::map<CUdevice_attribute, int64_t> values = {
      {CU_DEVICE_ATTRIBUTE_INTEGRATED, settings["integrated"]},
      {CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS, settings["pageable"]},
      {CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES, settings["host_tables"]},
      {CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY, 1},
      {CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED, !settings["cannot_map"]}};
  if (!require(values.contains(attribute), "a known attribute")) return CUDA_ERROR_INVALID_VALUE;
  *value = values.at(attribute);
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) {
  *context = primary;
  ++settings["contexts"];
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  require(context == primary, "the context is torch's");
  settings["left_changed"] = ++pushed;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  settings["left_changed"] = --pushed || capture_mode != CU_STREAM_CAPTURE_MODE_GLOBAL;
  return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuMemHostRegister(void* base, size_t size, unsigned flags) {
  if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
  require(flags == (CU_MEMHOSTREGISTER_PORTABLE | CU_MEMHOSTREGISTER_DEVICEMAP),
          "registrations are portable, mapped and writable");
  if (first_overlap(base, size) != mapped.end()) return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  if (settings["refuse"]) return CUDA_ERROR_OUT_OF_MEMORY;
  if (settings["read_only_pages"]) return CUDA_ERROR_INVALID_VALUE;
  const auto address = reinterpret_cast<uintptr_t>(base);
  mapped[address] = {size, address + kShift};
  return CUDA_SUCCESS;
}

CUresult cuMemHostUnregister(void* base) {
  if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
  return forget(base) ? CUDA_SUCCESS : CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED;
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* pointer, void* host, unsigned flags) {
  if (!has_context()) return CUDA_ERROR_INVALID_CONTEXT;
  require(flags == 0, "cuMemHostGetDevicePointer takes 0");
  if (first_overlap(host, 1) == mapped.end()) return CUDA_ERROR_INVALID_VALUE;
  *pointer = reinterpret_cast<uintptr_t>(host) + kShift;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  const auto found = first_overlap(reinterpret_cast<void*>(pointer - kShift), 1);
  if (found == mapped.end()) return CUDA_ERROR_INVALID_VALUE;
  const bool start = attribute == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR;
  require(start || attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE, "a known pointer attribute");
  *static_cast<uint64_t*>(value) = start ? found->second.handle : found->second.size;
  return CUDA_SUCCESS;
}

// What cudaMallocHost does.
extern "C" void double_pin(uintptr_t address, size_t size) {
  mapped[address] = {size, address + kShift};
}
