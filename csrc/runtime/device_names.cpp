// For redirect(): has torch parse "cuda", "mps" and "xpu" as unimem. Devices that are made from a
// type, as the engines' are, stay what they are. See Note [Two calls are rebound].
#include <c10/core/Device.h>

#include "base/imports.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

bool (*caller_means_the_gpu)() = nullptr;

// c10::Device's constructor, which on Apple's ABI returns the object.
c10::Device* parse_device(c10::Device* place, const std::string& text) {
  const c10::Device device(text);
  const bool ours =
      (device.is_cuda() || device.is_mps() || device.is_xpu()) && !caller_means_the_gpu();
  return new (place) c10::Device(ours ? kUnimem : device.type(), device.index());
}

}  // namespace

bool redirect_device_names(bool (*means_the_gpu)()) {
#ifdef __APPLE__
  const char* constructor =
      "_ZN3c106DeviceC1ERKNSt3__112basic_stringIcNS1_11char_traitsIcEENS1_9allocatorIcEEEE";
#else
  const char* constructor =
      "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
#endif
  caller_means_the_gpu = means_the_gpu;
  void* replacement = reinterpret_cast<void*>(&parse_device);
  rebind_import("libtorch_cpu.", constructor, replacement);  // For TorchScript.
  return rebind_import("libtorch_python.", constructor, replacement);
}

}  // namespace unimem
