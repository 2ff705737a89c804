// The current device, streams and events.
//
// Note [Streams share one queue]
// Work runs in the order in which it was issued, whichever stream is current. That satisfies every
// ordering that streams and events can ask for, so a stream is only a name, and waiting
// synchronizes it.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <utility>

#include "base/audit.h"
#include "base/torch_internals.h"
#include "ordering/marker.h"
#include "ordering/queue.h"
#include "ordering/side_work.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

using c10::Device;
using c10::Stream;

thread_local bool devices_hidden = false;
thread_local std::optional<Stream> pinned_stream;
thread_local std::array<c10::StreamId, std::numeric_limits<c10::DeviceIndex>::max()>
    current_streams;
std::atomic<c10::StreamId> last_stream{0};

Stream stream_on(Device device, c10::StreamId id) {
  return Stream(Stream::UNSAFE, resolve_device(device.index()), id);
}

class Guard final : public internals::GuardWithOneQueue {
 public:
  c10::DeviceType type() const override { return kUnimem; }
  c10::DeviceIndex deviceCount() const noexcept override {
    return devices_hidden ? 0 : device_count();
  }
  c10::DeviceCapability getDeviceCapability(Device device) const override {
    resolve_index(device.index());
    return {};  // Every dtype.
  }

  Device getDevice() const override { return {kUnimem, current_device()}; }
  void setDevice(Device device) const override { set_current_device(device.index()); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < device_count()) set_current_device(device.index());
  }
  Device exchangeDevice(Device device) const override {
    const Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void synchronizeDevice(c10::DeviceIndex index) const override {
    resolve_index(index);
    const audit::Span span("synchronize");
    join_side_work();
    queue::synchronize_device();
  }

  Stream getStream(Device device) const override {
    if (pinned_stream) return *pinned_stream;
    return stream_on(device, current_streams[resolve_index(device.index())]);
  }
  Stream getDefaultStream(Device device) const override { return stream_on(device, 0); }
  Stream getNewStream(Device device, int) const override {
    return stream_on(device, ++last_stream);
  }
  Stream getStreamFromGlobalPool(Device device, bool) const override {
    return getNewStream(device, 0);
  }
  Stream exchangeStream(Stream stream) const override {
    auto& current = current_streams[resolve_index(stream.device_index())];
    return stream_on(stream.device(), std::exchange(current, stream.id()));
  }
  void* getStreamNativeHandle(const Stream) const override { return nullptr; }
  bool queryStream(const Stream&) const override { return queue::idle(); }
  void synchronizeStream(const Stream&) const override {
    const audit::Span span("Stream.synchronize");
    queue::synchronize();
  }

  void record(void** event, const Stream&, c10::DeviceIndex, c10::EventFlag flag) const override {
    auto* earlier = static_cast<Marker*>(*event);
    *event = new Marker(internals::wants_timing(flag), earlier);
    delete earlier;
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Marker*>(event);
  }
  void block(void* event, const Stream& stream) const override {
    if (event) static_cast<Marker*>(event)->block();
    if (event && stream.id() != 0) static_cast<Marker*>(event)->block_copies();
  }
  bool queryEvent(void* event) const override {
    return !event || static_cast<Marker*>(event)->is_reached();
  }
  void synchronizeEvent(void* event) const override {
    const audit::Span span("Event.synchronize");
    if (event) static_cast<Marker*>(event)->wait();
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const audit::Span span("Event.elapsed_time");
    return static_cast<Marker*>(start)->milliseconds_until(*static_cast<Marker*>(end));
  }
};

}  // namespace

std::optional<Stream> pin_stream(std::optional<Stream> stream) {
  return std::exchange(pinned_stream, stream);
}

HideDevices::HideDevices() {
  devices_hidden = true;
}

HideDevices::~HideDevices() {
  devices_hidden = false;
}

void register_guard() {
  const c10::impl::DeviceGuardImplRegistrar registrar(kUnimem, new Guard());
}

}  // namespace unimem
