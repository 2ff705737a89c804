// Threads in the pool, the doors and the queue, for ThreadSanitizer. `make sanitize` runs it.
#include <barrier>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "base/pending.h"
#include "engines/engine.h"
#include "engines/queue.h"
#include "engines/reach.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "storage/holders.h"
#include "storage/origins.h"
#include "storage/write_hook.h"

using namespace unimem;

namespace {

constexpr int kThreads = 8, kRounds = 200;
const c10::Device kDevice(kUnimem, 0);
c10::Storage source, lazy;
std::barrier gate(kThreads);

// Runs its kernels late and in order, on a thread of its own, so TSan sees a missing wait.
class WorkerEngine final : public Engine, Mapper {
 public:
  c10::Device device() const override { return c10::kCPU; }
  EngineFacts facts() const override { return {true, true, true, ""}; }
  Mapper& mapper() override { return *this; }
  c10::Allocator* allocator() const override { return nullptr; }
  void launch(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack*) override {}
  Rules rules() const override { return {.overlap = Overlap::Allowed}; }
  std::optional<Region> map(ByteRange range) override {
    return Region{const_cast<char*>(range.begin), true};
  }
  void unmap(ByteRange, void*) override {}

  void enqueue(std::function<void()> kernel) {
    const std::lock_guard lock(mutex_);
    kernels_.push_back(std::move(kernel));
    changed_.notify_all();
  }
  void synchronize() override {
    std::unique_lock lock(mutex_);
    const size_t wanted = done_ + kernels_.size();
    changed_.wait(lock, [&] { return done_ >= wanted; });
  }
  void work() {
    for (std::unique_lock lock(mutex_);; ++done_, kernels_.pop_front(), changed_.notify_all()) {
      changed_.wait(lock, [&] { return !kernels_.empty(); });
      const std::function<void()> kernel = kernels_.front();
      lock.unlock();
      kernel();
      lock.lock();
    }
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> kernels_;
  size_t done_ = 0;
};

WorkerEngine& gpu = *new WorkerEngine();

void on_host(const c10::Storage& storage, Intent intent, std::function<void(char*)> kernel) {
  Access access(storage, intent);
  for_host(access);
  kernel(static_cast<char*>(const_cast<void*>(storage.data())));
}

void on_gpu(const c10::Storage& storage, Intent intent, std::function<void(char*)> kernel) {
  Access access(storage, intent);
  Location found[1];
  for_engine(gpu, access, found);
  {
    const queue::Launch launch(gpu);
    gpu.enqueue([=, bytes = static_cast<char*>(found[0].bytes->handle)] { kernel(bytes); });
  }
  after_launch(access, found);
}

c10::DataPtr allocate_to_fill(c10::Device device, size_t nbytes) {
  c10::DataPtr bytes = allocate_on(device, nbytes);
  if (!device.is_cpu()) pending::wait();
  return bytes;
}

c10::Storage filled(c10::Device device, size_t nbytes, int value) {
  c10::Storage storage({}, nbytes, allocate_to_fill(device, nbytes), allocator_for(device), true);
  std::memset(storage.mutable_data(), value, nbytes);
  return storage;
}

// Each thread writes its own byte of one lazy copy, while one of them writes the source too.
void write_lazy_copy(int thread, int round) {
  if (thread == 0) {
    source = filled(c10::kCPU, kThreads, 0);
    lazy = lazy_copy(source, /*offset=*/0, kThreads, kDevice).storage;
  }
  gate.arrive_and_wait();
  const auto run = (thread + round) % 2 ? on_gpu : on_host;
  run(lazy, Intent::Read, [=](char* bytes) { TORCH_CHECK(bytes[thread] == 0); });
  if (thread == round % kThreads) std::memset(source.mutable_data(), 7, kThreads);
  run(lazy, Intent::Write, [=](char* bytes) { ++bytes[thread]; });
  gate.arrive_and_wait();
  if (thread != 0) return;
  on_host(lazy, Intent::Read,
          [](char* bytes) { TORCH_CHECK(std::count(bytes, bytes + kThreads, 1) == kThreads); });
  TORCH_CHECK(static_cast<const char*>(source.data())[0] == 7);
  lazy = {};
}

// All make the first move of one source, each of a row, and then let go in any order.
void move_rows(int thread, int round) {
  constexpr size_t kRow = 64;
  if (thread == 0) source = filled(round % 2 ? kDevice : c10::kCPU, kRow * kThreads, round % 100);
  gate.arrive_and_wait();
  const c10::Storage row = round % 3 ? lazy_copy(source, thread * kRow, kRow, kDevice).storage
                                     : alias_storage(source, kDevice);
  gate.arrive_and_wait();
  if (thread == 0) source = {};
  on_gpu(row, Intent::Read, [=](char* bytes) { TORCH_CHECK(bytes[kRow - 1] == round % 100); });
  set_promise(row, Promise::None);
  has_sharers(row);
  if (thread % 4 == 1) resize_storage(row, 2 * kRow);
  if (thread % 4 == 2) Export{row};
}

void play(int thread) {
  std::mt19937 random(thread);
  for (int round = 0; round < kRounds; ++round) {
    move_rows(thread, round);
    const size_t size = size_t{1} << random() % 23;
    const c10::DataPtr bytes = allocate_to_fill(kDevice, size);
    auto* block = static_cast<char*>(bytes.get());
    block[0] = block[size - 1] = static_cast<char>(thread);
    if (random() % 16 == 0) pool::empty_cache();
    if (random() % 16 == 0) pool::snapshot();
    if (random() % 16 == 0) adopted_ranges(kDevice);
    TORCH_CHECK(block[0] == thread && block[size - 1] == thread);
    write_lazy_copy(thread, round);
  }
}

}  // namespace

int main() {
  register_write_hook();
  std::thread([] { gpu.work(); }).detach();
  queue::set_active_engine(&gpu);
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(play, thread);
  for (std::thread& thread : threads) thread.join();
  source = {};
  queue::synchronize();
  TORCH_CHECK(pool::stats(0).allocation[0].current == 0, "a block was never freed");
  std::puts("ThreadSanitizer found no race.");
}
