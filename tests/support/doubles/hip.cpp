// libamdhip64, with the numbers of HIP 7.1's hip_runtime_api.h.
#include "double.h"

namespace {

constexpr uintptr_t kShift = uintptr_t{1} << 50;
constexpr int kOtherDevice = 1;
thread_local int current = kOtherDevice, capture_mode = 0;

// A failure stays behind until it is fetched, and torch would blame it on its next op.
int fail(int error) {
  settings["last_error"] = error;
  return error;
}

}  // namespace

extern "C" {

int hipDriverGetVersion(int* version) {
  *version = 70100000;
  return 0;
}

int hipDeviceGetAttribute(int* value, int attribute, int device) {
  if (device != 0 || settings["no_device"]) return fail(101);
  const std::map<int, int64_t> values = {{3, !settings["cannot_map"]},
                                         {16, settings["integrated"]},
                                         {65, settings["pageable"]},
                                         {66, settings["host_tables"]}};
  if (!require(values.contains(attribute), "a known attribute")) return fail(1);
  *value = values.at(attribute);
  return 0;
}

int hipGetDevice(int* device) {
  *device = current;
  return 0;
}

int hipSetDevice(int device) {
  current = device;
  settings["left_changed"] = device != kOtherDevice || capture_mode != 0;
  return 0;
}

const char* hipGetErrorString(int) {
  return "invalid device ordinal";
}

int hipGetLastError() {
  const int error = settings["last_error"];
  settings["last_error"] = 0;
  return error;
}

int hipHostRegister(void* base, size_t size, unsigned flags) {
  require(current == 0, "the engine's device is current");
  require(flags == (1 | 2 | 8), "registrations are portable, mapped and coarse-grained");
  // Runtimes of 2024 accept this, and then unregister both.
  require(first_overlap(base, size) == mapped.end(), "registrations do not overlap");
  if (settings["refuse"]) return fail(2);
  const auto address = reinterpret_cast<uintptr_t>(base);
  mapped[address] = {size, address + kShift};
  return 0;
}

int hipThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return 0;
}

int hipHostUnregister(void* base) {
  require(capture_mode == 2, "memory calls end no capture");
  return forget(base) ? 0 : fail(713);
}

int hipHostGetDevicePointer(uintptr_t* pointer, void* host, unsigned flags) {
  require(flags == 0, "hipHostGetDevicePointer takes 0");
  if (first_overlap(host, 1) == mapped.end()) return fail(1);
  *pointer = reinterpret_cast<uintptr_t>(host) + kShift;
  return 0;
}

int hipPointerGetAttribute(uint64_t* value, int attribute, uintptr_t pointer) {
  const auto found = first_overlap(reinterpret_cast<void*>(pointer - kShift), 1);
  if (found == mapped.end()) return fail(1);
  require(attribute == 11 || attribute == 12, "a known pointer attribute");
  // The start is the host's address, and the size has 32 bits.
  if (attribute == 11) *value = found->first;
  if (attribute == 12) *reinterpret_cast<uint32_t*>(value) = found->second.size;
  return 0;
}

void double_pin(uintptr_t address, size_t size) {
  mapped[address] = {size, address + kShift};
}
}
