// The interfaces that torch asks a device for, one file each.
#pragma once

namespace unimem {

void register_guard();
void register_hooks();
void register_autocast();
void register_profiler();

// Starts torch's autograd engine without a thread for this device. See Note [No device thread].
void start_autograd_without_device_thread();

// While one lives, the guard tells the calling thread that there are no devices.
class HideDevices {
 public:
  HideDevices();
  HideDevices(const HideDevices&) = delete;
  HideDevices& operator=(const HideDevices&) = delete;
  ~HideDevices();
};

}  // namespace unimem
