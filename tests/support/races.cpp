// Threads in the pool, the doors, the queue and a GPU's own memory, for ThreadSanitizer. `make
// sanitize` runs it.
#include <barrier>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <deque>
#include <random>
#include <thread>

#include "base/locks.h"
#include "base/pending.h"
#include "engines/engine.h"
#include "ordering/queue.h"
#include "ordering/side_work.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "residency/budget.h"
#include "residency/residency.h"
#include "storage/holders.h"
#include "storage/origins.h"
#include "storage/write_hook.h"
#include "tensor/reach.h"

using namespace unimem;

namespace {

constexpr int kThreads = 8, kRounds = 100;
const c10::Device kDevice(kUnimem, 0);
c10::Storage source, lazy;
std::barrier gate(kThreads);

// Runs its kernels late and in order, on a thread of its own, so TSan sees a missing wait.
class WorkerEngine final : public Engine, Mapper, c10::DeviceAllocator {
 public:
  c10::Device device() const override { return c10::kCPU; }
  EngineFacts facts() const override { return {true, true, true, ""}; }
  Mapper& mapper() override { return *this; }
  bool has_own_memory() const override { return has_own_memory_; }
  void prefer_own_memory() override { has_own_memory_ = true; }
  c10::Allocator* allocator() const override { return const_cast<WorkerEngine*>(this); }

  // The only op is the copy_ of an upload or a download.
  void launch(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) override {
    const at::Tensor &to = stack->at(0).toTensor(), &from = stack->at(1).toTensor();
    enqueue([to = to.data_ptr(), from = from.const_data_ptr(), size = to.nbytes()] {
      std::memcpy(to, from, size);
    });
    if (!stack->at(2).toBool()) synchronize();
  }

  // As torch's allocator does, it frees a block in the order of the kernels.
  c10::DataPtr allocate(size_t nbytes) override {
    void* block = std::malloc(nbytes);
    const auto free = [](void* freed) { only->enqueue([=] { std::free(freed); }); };
    return {block, block, free, c10::kCPU};
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex) override { return {1 << 20, 1 << 20}; }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override { return {}; }
  void copy_data(void*, const void*, size_t) const override {}
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}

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

  static inline WorkerEngine* only = nullptr;

 private:
  std::atomic<bool> has_own_memory_{false};
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> kernels_;
  size_t done_ = 0;
};

WorkerEngine& gpu = *(WorkerEngine::only = new WorkerEngine());

void on_host(const c10::Storage& storage, Intent intent, std::function<void(char*)> kernel) {
  Uses uses(storage, intent);
  for_host(uses);
  kernel(static_cast<char*>(const_cast<void*>(storage.data())));
}

void on_gpu(const c10::Storage& storage, Intent intent, std::function<void(char*)> kernel) {
  Uses uses(storage, intent);
  Location found[1] = {{.used = storage.nbytes(), .first = 0, .last = storage.nbytes()}};
  for_engine(gpu, uses, found);
  {
    const queue::Launch launch(gpu);
    gpu.enqueue([=, bytes = static_cast<char*>(found[0].bytes->handle)] { kernel(bytes); });
  }
  hand_to_queue(gpu, uses, found);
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
  // An upload also reads the bytes that other threads write. It is then used for no other op.
  if (gpu.has_own_memory()) gate.arrive_and_wait();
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
  has_sharers(row);
  if (thread % 4 == 1) resize_storage(row, 2 * kRow);
  if (thread % 4 == 2) Export{row};
}

// One thread overwrites a lazy copy, with the copy skipped, while the others read it.
void overwrite_beside_readers(int thread, int round) {
  if (thread == 0) {
    source = filled(c10::kCPU, kThreads, 1);
    lazy = lazy_copy(source, /*offset=*/0, kThreads, kDevice).storage;
  }
  gate.arrive_and_wait();
  if (thread == round % kThreads) {
    on_gpu(lazy, Intent::Overwrite, [](char* bytes) { std::memset(bytes, 2, kThreads); });
  } else {
    on_gpu(lazy, Intent::Read,
           [=](char* bytes) { TORCH_CHECK(bytes[thread] == 1 || bytes[thread] == 2); });
  }
  gate.arrive_and_wait();
}

// Its uses go to a collective's fence, and every thread's door then joins that.
void join_a_collective(int thread) {
  if (thread == 0) {
    lazy = filled(kDevice, kThreads, 0);
    const auto uses = std::make_shared<Uses>(lazy, Intent::Write);
    const auto found = std::make_shared<std::array<Location, 1>>();
    for_engine(gpu, *uses, *found);
    const auto work = std::make_shared<SideWork>(gpu);
    work->block_stream = [bytes = static_cast<char*>(found->at(0).bytes->handle)] {
      gpu.enqueue([=] { bytes[0] = 3; });
    };
    work->finish = [=] {
      let_other_threads_run();
      hand_to_queue(gpu, *uses, *found), uses->end();
    };
    work->add(), uses->hand_to(Ownership(), kCollective, work.get());
  }
  gate.arrive_and_wait();
  on_gpu(lazy, Intent::Read, [](char* bytes) { TORCH_CHECK(bytes[0] == 3); });
  TORCH_CHECK(!own_uses(Ownership(), *lazy.unsafeGetStorageImpl()).has(kCollective));
  gate.arrive_and_wait();
}

// Together they want more than the GPU has, so each evicts the others' weights and results.
void crowd_the_gpu(int thread, std::mt19937& random) {
  constexpr size_t kSize = 64 << 10;
  const c10::Storage host = filled(c10::kCPU, kSize, thread), total = filled(kDevice, kSize, 0);
  const c10::Storage weight = lazy_copy(host, /*offset=*/0, kSize, kDevice).storage;
  for (int step = 0; step < 4; ++step) {
    on_gpu(weight, Intent::Read, [=](char* bytes) { TORCH_CHECK(bytes[kSize - 1] == thread); });
    on_gpu(total, Intent::Write, [](char* bytes) { ++bytes[0]; });
    if (random() % 8 == 0) residency::empty_cache();
  }
  on_host(total, Intent::Read, [](char* bytes) { TORCH_CHECK(bytes[0] == 4); });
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
    crowd_the_gpu(thread, random);
    overwrite_beside_readers(thread, round);
    join_a_collective(thread);
  }
}

}  // namespace

int main() {
  register_write_hook();
  std::thread([] { gpu.work(); }).detach();
  queue::set_active_engine(&gpu);
  gpu.total_memory = 1 << 20;
  budget::set_cap(400 << 10);
  for (const bool has_own_memory : {false, true}) {
    if (has_own_memory) gpu.prefer_own_memory();
    std::vector<std::thread> threads;
    for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(play, thread);
    for (std::thread& thread : threads) thread.join();
  }
  TORCH_CHECK(gpu_blocks.peak_bytes > 256 << 10, "the GPU's memory was never crowded");
  source = lazy = {};
  queue::synchronize();
  TORCH_CHECK(pool::stats(0).allocation[0].current == 0, "a block was never freed");
  std::puts("ThreadSanitizer found no race.");
}
