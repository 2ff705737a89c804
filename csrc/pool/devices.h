// Which device indices exist, and which one the calling thread uses.
#pragma once

#include <c10/core/Device.h>

namespace unimem {

constexpr c10::DeviceType kUnimem = c10::DeviceType::PrivateUse1;
constexpr long kMostDevices = 64;

// One for each NUMA node, and at least one for each of torchrun's ranks on this machine, unless
// TORCH_UNIMEM_DEVICES asks for another number.
c10::DeviceIndex device_count();

c10::DeviceIndex current_device();
void set_current_device(c10::DeviceIndex index);

// Turns -1 into the current index. Any other invalid index is an error that names the valid ones.
c10::DeviceIndex resolve_index(int64_t index);

inline c10::Device resolve_device(int64_t index) {
  return {kUnimem, resolve_index(index)};
}

}  // namespace unimem
