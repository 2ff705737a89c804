// Tells an open audit, and a running profiler, about every op, retag, copy and wait.
#pragma once

#include <c10/util/FunctionRef.h>

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

namespace unimem::audit {

struct Counts {
  uint64_t retags, retagged_bytes, launches, waits, cpu_ops, uploaded_bytes, downloaded_bytes,
      registrations;
};

// Why bytes cross the link to a GPU that has memory of its own.
enum class Crossing {
  FirstUpload,
  UploadAgain,
  UploadOfShared,
  CopyToGpu,
  CopyToHost,
  HostTouches,
  Eviction,
  InPlace,  // Kernels use them in the host's memory. It is neither an upload nor a download.
  Count,
};

// What happened while one Span lived.
struct Activity {
  using Clock = std::chrono::system_clock;  // The profiler's.

  std::string_view name;
  Clock::time_point start = Clock::now(), end = {};
  Counts counts = {};
  size_t copied_bytes = 0;
  std::string why_copied = {}, why_on_the_cpu = {};
};

struct Listener {
  // Called before the copy. If `stoppable`, it may throw to forbid it.
  void (*on_copy)(std::string_view reason, size_t nbytes, bool stoppable);
  void (*on_fallback)(std::string_view op, std::string_view reason);
  // For each outermost Span, with those inside it added in. It may be null.
  void (*on_op)(const Activity& activity);
};

// Null ends the listening.
void set_listener(const Listener* listener);

// `record` is given each Span without those inside it, and must not call Python. Null ends that.
void set_profiler(void (*record)(const Activity& activity));

inline std::atomic<bool> spans_are_wanted{false};
inline std::atomic<bool> are_copies_forbidden{false};  // One that only saves time is then left out.

// One thing that the device does: an op, a move, a copy or a wait. What this thread notes while it
// lives is put down to it. `name` must outlive it.
class Span {
 public:
  // For a place where Python must not run. An audit hears of it only as a part of another.
  enum class Quiet : bool { No, Yes };

  explicit Span(std::string_view name, Quiet quiet = Quiet::No) {
    if (spans_are_wanted.load(std::memory_order_relaxed)) [[unlikely]]
      open(name, quiet);
  }
  Span(const Span&) = delete;
  Span& operator=(const Span&) = delete;
  ~Span() noexcept(false) {
    if (state_) [[unlikely]]
      close();
  }

  struct State;

 private:
  void open(std::string_view name, Quiet quiet);
  void close();

  State* state_ = nullptr;
};

// Whether an audit is open or a profiler runs.
bool is_observed();

// Of what happened while anyone was listening.
Counts counts();

void note_retag(c10::function_ref<size_t()> nbytes);
void note_crossing(Crossing why, size_t nbytes);
// The bytes so far, by reason in words.
std::map<std::string, uint64_t> crossings();
void note_cpu_op();
void note_launch();
void note_wait();
void note_registration();

// For the innermost Span alone: it is no op, but runs kernels of that kind.
void note_kernels(bool on_a_gpu);

// Call these with no lock held: the listener takes the GIL.
void note_copy(std::string_view reason, size_t nbytes);
void note_unstoppable_copy(std::string_view reason, size_t nbytes);
// From a place where Python must not run. The listener hears of it at the next flush(), until
// which `reason` must live.
void note_copy_later(std::string_view reason, size_t nbytes);
void flush();
// An op runs on the cpu engine although another is active.
void note_fallback(std::string_view op, std::string_view reason);

// Why this thread is about to copy, for code further down that knows only how much.
inline thread_local std::string_view copy_reason;

}  // namespace unimem::audit
