#include "queues.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdlib>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "machine.h"

namespace simulated {
namespace {

using namespace std::chrono_literals;
using Lock = std::unique_lock<std::mutex>;

uint64_t position_in(const Clock& clock, Stream stream) {
  const auto found = clock.find(stream);
  return found == clock.end() ? 0 : found->second;
}

bool conflict(const Job& one, const Job& other) {
  for (const Job::Touch& a : one.touches) {
    for (const Job::Touch& b : other.touches) {
      const char *first = host_address(a.address), *second = host_address(b.address);
      if ((a.writes || b.writes) && first < second + b.size && second < first + a.size) return true;
    }
  }
  return false;
}

class Gpu {
 public:
  void submit(Stream stream, Job job, bool is_kernel) {
    const Lock lock(mutex_);
    Queue& queue = queues_[stream];
    ++queue.submitted;
    if (job.run) queue.jobs.push_back({queue.submitted, ++jobs_, queue.after, std::move(job)});
    if (is_kernel) latest_kernel_ = {stream, queue.submitted};
  }

  bool is_beside_a_kernel(Stream stream) {
    const Lock lock(mutex_);
    const auto [on, position] = latest_kernel_;
    return on != stream && position_in(*queues_[stream].after, on) < position;
  }

  Clock end_of(Stream stream) {
    const Lock lock(mutex_);
    Clock end = *queues_[stream].after;
    end[stream] = queues_[stream].submitted;
    return end;
  }

  Clock end_of_all() { return Lock(mutex_), everything(); }

  void make_wait(Stream stream, const Clock& point) {
    const Lock lock(mutex_);
    Clock after = *queues_[stream].after;
    advance(after, point);
    queues_[stream].after = std::make_shared<const Clock>(std::move(after));
  }

  void run_until(const Clock& point) {
    Lock lock(mutex_);
    if (has_jobs_before(point)) ask_worker({point, /*waits=*/true}, lock);
    advance(known_to_be_done_, point);
  }

  bool poll(const Clock& point) {
    Lock lock(mutex_);
    const auto is_known = [&](const auto& end) {
      return position_in(known_to_be_done_, end.first) >= end.second;
    };
    if (std::ranges::all_of(point, is_known)) return true;
    if (has_jobs_before(point)) ask_worker({point, /*waits=*/false}, lock);
    if (!has_jobs_before(point)) advance(known_to_be_done_, point);
    return false;
  }

  std::atomic<int> error{0};

 private:
  struct Queued {
    uint64_t position, number;  // In its queue, and among all jobs.
    std::shared_ptr<const Clock> after;
    Job job;
  };
  struct Queue {
    std::deque<Queued> jobs;
    uint64_t submitted = 0;
    std::shared_ptr<const Clock> after = std::make_shared<const Clock>();
    bool is_stalled = false;
  };
  struct Request {
    const Clock& point;
    bool waits;  // Otherwise one job will do.
    bool is_served = false;
    std::chrono::milliseconds stalled_for = 0ms;
  };

  Clock everything() const {
    Clock end;
    for (const auto& [stream, queue] : queues_) end[stream] = queue.submitted;
    return end;
  }

  bool is_due(Stream stream, uint64_t position) {
    const Queue& queue = queues_[stream];
    return !queue.jobs.empty() && queue.jobs.front().position <= position;
  }

  bool has_jobs_before(const Clock& point) {
    return std::ranges::any_of(point, [&](auto end) { return is_due(end.first, end.second); });
  }

  // A stream whose first job comes before the point, and can run now.
  const Stream* ready_for(const Clock& point) {
    for (const auto& [stream, position] : point) {
      const auto found = queues_.try_emplace(stream).first;
      if (is_due(stream, position) && !found->second.is_stalled &&
          !has_jobs_before(*found->second.jobs.front().after)) {
        return &found->first;
      }
    }
    return nullptr;
  }

  // That stream, unless a later job on another one races with its first.
  const Stream* next_for(const Clock& point) {
    const Stream* ready = ready_for(point);
    if (!ready) return nullptr;
    const Queued& first = queues_[*ready].jobs.front();
    for (auto& [stream, queue] : queues_) {
      auto later = std::ranges::upper_bound(queue.jobs, first.number, {}, &Queued::number);
      for (; stream != *ready && later != queue.jobs.end(); ++later) {
        if (position_in(*later->after, *ready) >= first.position) break;
        if (!conflict(first.job, later->job)) continue;
        Clock racer = *later->after;
        racer[stream] = later->position;
        if (const Stream* overtakes = ready_for(racer)) return overtakes;
      }
    }
    return ready;
  }

  void run_first_of(Queue& queue, Lock& lock) {
    Job& job = queue.jobs.front().job;
    lock.unlock();
    const int status = error ? 0 : job.run();
    if (status != kNotYet) job.run = nullptr;
    lock.lock();
    if ((queue.is_stalled = status == kNotYet)) return;
    if (status) error = status;
    queue.jobs.pop_front();
  }

  // The peer may itself be waiting for work on another of our streams.
  void outwait_peer(Request& request, Lock& lock) {
    if (request.stalled_for > 90s) std::abort();
    const Stream* other = request.stalled_for > 500ms ? next_for(everything()) : nullptr;
    if (other) return run_first_of(queues_[*other], lock);
    lock.unlock(), std::this_thread::sleep_for(1ms), lock.lock();
    request.stalled_for += 1ms;
    for (auto& [stream, queue] : queues_) queue.is_stalled = false;
  }

  // Jobs run on a thread of their own, away from the caller's modes and allocators.
  void ask_worker(Request request, Lock& lock) {
    std::call_once(started_, [this] { std::thread([this] { work(); }).detach(); });
    requests_.push_back(&request);
    changed_.notify_all();
    changed_.wait(lock, [&] { return request.is_served; });
  }

  [[noreturn]] void work() {
    for (Lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return !requests_.empty(); });
      Request& request = *requests_.front();
      requests_.pop_front();
      if (const Stream* next = next_for(request.point)) {
        run_first_of(queues_[*next], lock);
      } else if (has_jobs_before(request.point)) {
        outwait_peer(request, lock);
      }
      request.is_served = !request.waits || !has_jobs_before(request.point);
      request.is_served ? changed_.notify_all() : requests_.push_back(&request);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::once_flag started_;
  std::map<Stream, Queue> queues_;
  std::deque<Request*> requests_;
  uint64_t jobs_ = 0;
  std::pair<Stream, uint64_t> latest_kernel_;
  Clock known_to_be_done_;
};

Gpu& gpu() {
  static auto& only = *new Gpu();
  return only;
}

}  // namespace

void advance(Clock& clock, const Clock& to) {
  for (const auto& [stream, position] : to) clock[stream] = std::max(clock[stream], position);
}

void submit(Stream stream, Job job, bool is_kernel) {
  gpu().submit(stream, std::move(job), is_kernel);
}

bool is_beside_a_kernel(Stream stream) {
  return gpu().is_beside_a_kernel(stream);
}

Clock end_of(Stream stream) {
  return gpu().end_of(stream);
}

Clock end_of_all() {
  return gpu().end_of_all();
}

void make_wait(Stream stream, const Clock& point) {
  gpu().make_wait(stream, point);
}

int run_until(const Clock& point) {
  return gpu().run_until(point), sticky_error();
}

bool poll(const Clock& point) {
  return gpu().poll(point);
}

int sticky_error() {
  return gpu().error;
}

}  // namespace simulated
