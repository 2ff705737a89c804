#include "machine.h"

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <map>
#include <mutex>
#include <string_view>
#include <thread>

namespace simulated {
namespace {

// No process has such addresses, so the host crashes if it follows one.
constexpr uintptr_t kElsewhere = uintptr_t{1} << 60;

std::atomic<int64_t> counters[kCounters];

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
}

bool computes() {
  static const bool answer = is_set("SIMULATED_GPU_MODE", "computing");
  return answer;
}

bool is_coherent() {
  static const bool answer = is_set("SIMULATED_GPU_MACHINE", "coherent");
  return answer;
}

void submit(std::function<int()> job) {
  queue().submit(std::move(job));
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
  const bool elsewhere = !is_coherent() && range_at(host).kind == Memory::Registered;
  return reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(host) | (elsewhere ? kElsewhere : 0));
}

void* reach(const void* device, size_t size) {
  char* host = host_address(device);
  if (is_coherent()) return host;
  const Range range = range_at(host);
  const bool inside = range.kind != Memory::Pageable && host + size <= range.host + range.size;
  return inside && device_address(host) == device ? host : nullptr;
}

}  // namespace simulated

extern "C" int64_t simulated_gpu_count(simulated::Counter counter) {
  return simulated::counters[counter];
}
