// Device times for torch's profiler, which marks the start and the end of each op.
#include <torch/csrc/profiler/stubs/base.h>

#include <chrono>

#include "ordering/marker.h"
#include "ordering/queue.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

using Mark = torch::profiler::impl::ProfilerVoidEventStub;

Marker& marker_of(const Mark* mark) {
  return *static_cast<Marker*>(mark->get());
}

class Profiler final : public torch::profiler::impl::ProfilerStubs {
 public:
  bool enabled() const override { return true; }

  void record(c10::DeviceIndex* device, Mark* mark, int64_t* cpu_ns) const override {
    *mark = std::make_shared<Marker>(/*timed=*/true);
    if (device) *device = current_device();
    if (cpu_ns) *cpu_ns = std::chrono::nanoseconds(marker_of(mark).made.time_since_epoch()).count();
  }
  float elapsed(const Mark* start, const Mark* end) const override {
    return static_cast<float>(1000 * marker_of(start).milliseconds_until(marker_of(end)));
  }

  void onEachDevice(std::function<void(int)> visit) const override {
    for (int index = 0; index < device_count(); ++index) visit(index);
  }
  void synchronize() const override { queue::synchronize(); }

  // These annotate a vendor's own profiler, and there is none.
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
};

}  // namespace

void register_profiler() {
  torch::profiler::impl::registerPrivateUse1Methods(new Profiler());
}

}  // namespace unimem
