#include "pool/devices.h"

#include <c10/util/Exception.h>

#include "base/flags.h"
#include "pool/numa.h"

namespace unimem {
namespace {

thread_local c10::DeviceIndex current = 0;

[[gnu::noinline]] c10::DeviceIndex count_devices() {
  const char* text = std::getenv("TORCH_UNIMEM_DEVICES");
  if (!text || !*text) {
    const char* ranks = std::getenv("LOCAL_WORLD_SIZE");
    const long wanted = std::max<long>(device_nodes().size(), ranks ? std::atol(ranks) : 0);
    return static_cast<c10::DeviceIndex>(std::clamp<long>(wanted, 1, kMostDevices));
  }
  char* rest = nullptr;
  const long count = std::strtol(text, &rest, 10);
  TORCH_CHECK_VALUE(!*rest && count >= 1 && count <= kMostDevices, "Invalid value '", text,
                    "' for TORCH_UNIMEM_DEVICES. The choices are: 1 to ", kMostDevices, ".");
  return static_cast<c10::DeviceIndex>(count);
}

std::string valid_devices() {
  const int last = device_count() - 1;
  if (flags::stands_for != kUnimem) {
    return c10::str("a redirected process has ",
                    last == 0 ? "one GPU" : c10::str(last + 1, " devices"),
                    ". Start a process for each GPU with torchrun, or run without torch-unimem");
  }
  return last == 0 ? "the only valid device is unimem:0"
                   : c10::str("the valid devices are unimem:0 to unimem:", last);
}

}  // namespace

c10::DeviceIndex device_count() {
  static const c10::DeviceIndex count = count_devices();
  return count;
}

c10::DeviceIndex current_device() {
  return current;
}

void set_current_device(c10::DeviceIndex index) {
  current = resolve_index(index);
}

c10::DeviceIndex resolve_index(int64_t index) {
  if (index == -1) return current;
  TORCH_CHECK(index >= 0 && index < device_count(), "Invalid device index ", index, ": ",
              valid_devices(), ".");
  return static_cast<c10::DeviceIndex>(index);
}

}  // namespace unimem
