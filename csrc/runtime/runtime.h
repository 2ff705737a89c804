// The interfaces that torch asks a device for, one file each.
#pragma once

#include <c10/core/Stream.h>

#include <optional>

namespace unimem {

void register_device_allocator();
void register_guard();
void register_hooks();
void register_autocast();
void register_profiler();
void register_profiler_lane();
void register_autograd_engine();

// `means_the_gpu` is asked at each such name. False if torch's parser cannot be reached.
bool redirect_device_names(bool (*means_the_gpu)());

// Has the guard give this thread `stream` as the current one of any device index, or stop that.
// Returns the earlier setting.
std::optional<c10::Stream> pin_stream(std::optional<c10::Stream> stream);

// While one lives, the guard tells the calling thread that there are no devices.
class HideDevices {
 public:
  HideDevices();
  HideDevices(const HideDevices&) = delete;
  HideDevices& operator=(const HideDevices&) = delete;
  ~HideDevices();
};

}  // namespace unimem
