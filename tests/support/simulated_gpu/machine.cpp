#include "machine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

namespace simulated {
namespace {

// No process has such addresses, so the host crashes if it follows one.
constexpr uintptr_t kElsewhere = uintptr_t{1} << 60;

std::atomic<int64_t> counters[kCounters];

std::atomic<double> nanoseconds{0};

// NVIDIA's driver serves a GPU's read of a writable mapping as a write, which copies a file's page.
void fault_in(const void* bytes, size_t size) {
  constexpr int kPopulateWrite = 23;
  const size_t lead = reinterpret_cast<uintptr_t>(bytes) % getpagesize();
  if (computes())
    madvise(static_cast<char*>(const_cast<void*>(bytes)) - lead, lead + size, kPopulateWrite);
}

bool is_set(const char* variable, std::string_view value) {
  const char* found = std::getenv(variable);
  return found && found == value;
}

class Queue {
 public:
  void submit(std::function<int()> job) {
    const std::lock_guard lock(mutex_);
    if (job) jobs_.push_back({submitted + 1, std::move(job)});
    ++submitted;
  }

  void submit_after(uint64_t position, std::function<int()> job) {
    const std::lock_guard lock(mutex_);
    auto later = jobs_.begin() + is_due(wanted_);  // The first may be running.
    while (later != jobs_.end() && later->position <= position) ++later;
    jobs_.insert(later, {position + 1, std::move(job)});
  }

  // Jobs run on a thread of their own, away from the caller's modes and allocators.
  void run_until(uint64_t position) {
    std::unique_lock lock(mutex_);
    if (is_due(position)) {
      std::call_once(started_, [this] { std::thread([this] { work(); }).detach(); });
      wanted_ = std::max(wanted_, position);
      changed_.notify_all();
      changed_.wait(lock, [&] { return !is_due(position); });
    }
    completed = std::max(completed.load(), position);
  }

  std::atomic<uint64_t> submitted{0}, completed{0};
  std::atomic<int> error{0};

 private:
  struct Job {
    uint64_t position;
    std::function<int()> run;
  };

  bool is_due(uint64_t position) const {
    return !jobs_.empty() && jobs_.front().position <= position;
  }

  [[noreturn]] void work() {
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return is_due(wanted_); });
      auto run = std::move(jobs_.front().run);
      lock.unlock();
      if (!error) error = run();
      run = nullptr;
      lock.lock();
      jobs_.pop_front();
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::once_flag started_;
  std::deque<Job> jobs_;
  uint64_t wanted_ = 0;
};

Queue& queue() {
  static auto& only = *new Queue();
  return only;
}

struct OtherStreams {
  std::mutex mutex;
  uint64_t waited_for = 0;
  std::vector<std::function<int()>> unfinished;
} other_streams;
std::atomic<uint64_t> latest_kernel{0};

std::mutex ranges_mutex;

// By their ends.
std::map<const char*, Range>& ranges() {
  static auto& all = *new std::map<const char*, Range>();
  return all;
}

char* host_address(const void* address) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(address) & ~kElsewhere);
}

}  // namespace

void count(Counter counter, int64_t amount) {
  counters[counter] += amount;
  if (counter == kKernels) latest_kernel = submitted() + 1;
}

int64_t count_of(Counter counter) {
  return counters[counter];
}

bool computes() {
  static const bool answer = is_set("SIMULATED_GPU_MODE", "computing");
  return answer;
}

void count_use(const void* address, size_t size) {
  constexpr double kBytesPerNanosecond = 1000;
  static const char* const host_share = std::getenv("SIMULATED_GPU_HOST_SPEED");
  const bool on_host = range_at(address).kind != Memory::Device;
  if (on_host) count(kTouchedOnHost, size);
  nanoseconds += size / kBytesPerNanosecond / (on_host && host_share ? std::atof(host_share) : 1);
}

double milliseconds_of_work() {
  return 1e-3 * counters[kKernels] + 1e-6 * nanoseconds;
}

void count_copy(const void* to, const void* from, size_t size) {
  if (is_coherent() && range_at(from).kind == Memory::Pageable) fault_in(from, size);
  count(kCopiedBytes, size);
  const Memory target = range_at(to).kind, source = range_at(from).kind;
  if ((target == Memory::Device) == (source == Memory::Device)) return;
  count(target == Memory::Device ? kUploaded : kDownloaded, size);
  if (source == Memory::Pageable) count(kUploadedPageable, size);
}

bool is_discrete() {
  static const bool answer = is_set("SIMULATED_GPU_MACHINE", "discrete") ||
                             is_set("SIMULATED_GPU_MACHINE", "coherent_discrete");
  return answer;
}

bool is_coherent() {
  static const bool answer = is_set("SIMULATED_GPU_MACHINE", "coherent") ||
                             is_set("SIMULATED_GPU_MACHINE", "coherent_discrete");
  return answer;
}

void submit(std::function<int()> job) {
  queue().submit(std::move(job));
}

void submit_upload_beside(size_t size, std::function<int()> starts, std::function<int()> ends) {
  const std::lock_guard lock(other_streams.mutex);
  if (other_streams.waited_for < latest_kernel) count(kUploadedBeside, size);
  if (starts) queue().submit_after(other_streams.waited_for, std::move(starts));
  other_streams.unfinished.push_back(std::move(ends));
}

void submit_beside(std::function<int()> ends) {
  const std::lock_guard lock(other_streams.mutex);
  other_streams.unfinished.push_back(std::move(ends));
}

void other_streams_wait_for(uint64_t position) {
  const std::lock_guard lock(other_streams.mutex);
  other_streams.waited_for = std::max(other_streams.waited_for, position);
}

void wait_for_other_streams() {
  const std::lock_guard lock(other_streams.mutex);
  for (auto& end : std::exchange(other_streams.unfinished, {})) submit(std::move(end));
}

uint64_t submitted() {
  return queue().submitted;
}

int wait_until(uint64_t position) {
  count(kWaits);
  queue().run_until(position);
  return sticky_error();
}

bool poll(uint64_t position) {
  if (queue().completed >= position) return true;
  queue().run_until(queue().completed + 1);
  return false;
}

int sticky_error() {
  return queue().error;
}

bool add_range(Range range) {
  const std::lock_guard lock(ranges_mutex);
  const auto next = ranges().upper_bound(range.host);
  if (next != ranges().end() && next->second.host < range.host + range.size) return false;
  ranges().emplace(range.host + range.size, range);
  return true;
}

size_t remove_range(Memory kind, const void* host) {
  const Range found = range_at(host);
  if (found.kind != kind || found.host != host) return 0;
  const std::lock_guard lock(ranges_mutex);
  ranges().erase(found.host + found.size);
  return found.size;
}

Range range_at(const void* host_or_device) {
  char* host = host_address(host_or_device);
  const std::lock_guard lock(ranges_mutex);
  const auto next = ranges().upper_bound(host);
  const bool inside = next != ranges().end() && next->second.host <= host;
  return inside ? next->second : Range{Memory::Pageable, host, 0};
}

void* device_address(const void* host) {
  const Memory kind = range_at(host).kind;
  const bool elsewhere =
      kind == Memory::Device ? is_discrete() : kind == Memory::Registered && !is_coherent();
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(host) | (elsewhere ? kElsewhere : 0));
}

void* reach(const void* device, size_t size) {
  char* host = host_address(device);
  const Range range = range_at(host);
  if (is_coherent() && range.kind != Memory::Device && host == device) {
    return fault_in(host, size), host;
  }
  const bool inside = range.kind != Memory::Pageable && host + size <= range.host + range.size;
  return inside && device_address(host) == device ? host : nullptr;
}

}  // namespace simulated

extern "C" int64_t simulated_gpu_count(simulated::Counter counter) {
  return simulated::counters[counter];
}
