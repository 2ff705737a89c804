// The device's lane in a profiler's trace, with a row each for ops, moves, copies and waits.
//
// Its events are annotations, since profiler.cpp already gives each op its device time, and torch
// would add any other kind to the total again.
#include <kineto/libkineto.h>
#include <torch/csrc/profiler/orchestration/observer.h>

#include "base/audit.h"
#include "base/locks.h"
#include "base/torch_internals.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

using libkineto::ActivityType;
using libkineto::CpuTraceBuffer;

constexpr int32_t kLane = 1 << 22;  // In place of a process id, and above any that Linux gives.
enum Row { kOps, kMoves, kCopies, kWaits };
constexpr const char* kRowNames[] = {"ops", "moves", "copies", "waits"};

CpuTraceBuffer* recording = nullptr;  // Guarded by Lock::Audit.

libkineto::GenericTraceActivity& add_event(const audit::Activity& activity, Row row,
                                           const std::string& name) {
  recording->emplace_activity(recording->span, ActivityType::GPU_USER_ANNOTATION, name);
  auto& event = *recording->activities.back();
  event.startTime = std::chrono::nanoseconds(activity.start.time_since_epoch()).count();
  event.endTime = std::chrono::nanoseconds(activity.end.time_since_epoch()).count();
  event.device = kLane;
  event.resource = row;
  return event;
}

// Kineto writes text into its JSON as it is.
std::string without_quotes(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](unsigned char c) { return c == '"' || c == '\\' || c < ' '; },
      '\'');
  return text;
}

void record_in_lane(const audit::Activity& activity) {
  const std::lock_guard lock(mutex_for(Lock::Audit));
  if (!recording) return;
  const audit::Counts& counts = activity.counts;
  if (counts.launches || counts.cpu_ops) {
    const char* where = counts.launches ? " (launch)" : " (cpu engine)";
    auto& op = add_event(activity, kOps, std::string(activity.name) + where);
    if (!activity.why_on_the_cpu.empty()) {
      op.addMetadataQuoted("reason", without_quotes(activity.why_on_the_cpu));
    }
  }
  if (counts.retags) {
    add_event(activity, kMoves, "unimem::move")
        .addMetadataQuoted("bytes", std::to_string(counts.retagged_bytes));
  }
  if (activity.copied_bytes) {
    auto& copy = add_event(activity, kCopies, "unimem::copy");
    copy.addMetadataQuoted("bytes", std::to_string(activity.copied_bytes));
    copy.addMetadataQuoted("reason", without_quotes(activity.why_copied));
  }
  if (counts.waits) add_event(activity, kWaits, "unimem::wait");
}

// Every trace has one, and it stays empty unless the trace is of this device.
class LaneSession final : public libkineto::IActivityProfilerSession {
 public:
  ~LaneSession() override { stop(); }

  void start() override {
    using namespace torch::profiler::impl;
    shown_ = profilerEnabled() &&
             getProfilerConfig().state == ProfilerState::KINETO_PRIVATEUSE1_FALLBACK;
    if (shown_) set_recording(events_.get());
  }
  void stop() override {
    if (events_ && recording == events_.get()) set_recording(nullptr);
  }
  std::vector<std::string> errors() override { return {}; }

  using IActivityProfilerSession::processTrace;
  void processTrace(libkineto::ActivityLogger& logger) override {
    for (const auto& event : events_->activities) event->log(logger);
  }
  std::unique_ptr<CpuTraceBuffer> getTraceBuffer() override { return std::move(events_); }

  std::unique_ptr<libkineto::DeviceInfo> getDeviceInfo() override {
    if (!shown_) return nullptr;
    return std::unique_ptr<libkineto::DeviceInfo>(
        new libkineto::DeviceInfo{kLane, kLane, "unimem", "unimem"});
  }
  std::vector<libkineto::ResourceInfo> getResourceInfos() override {
    std::vector<libkineto::ResourceInfo> rows;
    for (int row = kOps; shown_ && row <= kWaits; ++row) {
      rows.push_back(internals::lane_row<libkineto::ResourceInfo>(kLane, row, kRowNames[row]));
    }
    return rows;
  }

 private:
  static void set_recording(CpuTraceBuffer* events) {
    audit::set_profiler(events ? &record_in_lane : nullptr);
    const std::lock_guard lock(mutex_for(Lock::Audit));
    recording = events;
  }

  std::unique_ptr<CpuTraceBuffer> events_ = std::make_unique<CpuTraceBuffer>();
  bool shown_ = false;
};

class LaneProfiler final : public libkineto::IActivityProfiler {
 public:
  using Session = std::unique_ptr<libkineto::IActivityProfilerSession>;
  using Types = std::set<ActivityType>;

  const std::string& name() const override { return name_; }
  const Types& availableActivities() const override { return types_; }
  Session configure(const Types&, const libkineto::Config&) override {
    return std::make_unique<LaneSession>();
  }
  Session configure(int64_t, int64_t, const Types& types,
                    const libkineto::Config& config) override {
    return configure(types, config);
  }

 private:
  const std::string name_ = "unimem";
  const Types types_ = {ActivityType::GPU_USER_ANNOTATION};
};

}  // namespace

void register_profiler_lane() {
  libkineto::api().registerProfilerFactory([] { return std::make_unique<LaneProfiler>(); });
}

}  // namespace unimem
