#include "memory/devices.h"

#include <c10/util/Exception.h>

namespace unimem {
namespace {

thread_local c10::DeviceIndex current = 0;

std::string valid_devices() {
  const int last = device_count() - 1;
  return last == 0 ? "the only valid device is unimem:0"
                   : c10::str("the valid devices are unimem:0 to unimem:", last);
}

}  // namespace

c10::DeviceIndex device_count() {
  return 1;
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
