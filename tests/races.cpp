// Threads in the pool and the ownership code, for ThreadSanitizer. `make sanitize` runs it.
#include <barrier>
#include <cstdio>
#include <cstring>
#include <random>
#include <thread>

#include "pool/allocators.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "storage/adopted.h"
#include "storage/copy_on_write.h"
#include "storage/shared_bytes.h"
#include "storage/visibility.h"
#include "storage/watchers.h"

using namespace unimem;

namespace {

constexpr int kThreads = 8, kRounds = 300;
const c10::Device kDevice(kUnimem, 0);
c10::Storage source, cow;
std::barrier gate(kThreads);

// All make the first write to one copy-on-write storage.
void write_cow(int thread) {
  c10::Storage kept;
  if (thread == 0) {
    kept = {{}, kThreads, host_allocator(), /*resizable=*/true};
    std::memset(kept.mutable_data(), 0, kThreads);
    cow = cow_copy(kept, kDevice);
  }
  gate.arrive_and_wait();
  materialize(cow);
  static_cast<char*>(cow.mutable_data())[thread] = 1;
  gate.arrive_and_wait();
  for (int i = 0; kept && i < kThreads; ++i) {
    TORCH_CHECK(static_cast<const char*>(cow.data())[i] == 1);
    TORCH_CHECK(static_cast<const char*>(kept.data())[i] == 0);
  }
  if (kept) cow = {};
}

void play(int thread) {
  std::mt19937 random(thread);
  for (int round = 0; round < kRounds; ++round) {
    if (thread == 0) {
      source = {{}, 64, round % 2 ? device_allocator(0) : host_allocator(), /*resizable=*/true};
      std::memset(source.mutable_data(), round % 100, 64);
    }
    gate.arrive_and_wait();
    const c10::Storage moved = share_storage(source, kDevice);  // All make the first move.
    note_adopted(moved);
    gate.arrive_and_wait();
    if (thread == 0) source = {};  // The owners now let go in any order.

    const c10::Storage back = share_storage(moved, c10::kCPU);
    const auto* bytes = static_cast<const char*>(back.data());
    TORCH_CHECK(bytes[63] == round % 100);
    const c10::VariableVersion version(/*version=*/0);
    watch({moved, back, {bytes, bytes + 64}, /*repeats=*/false, version});
    witness_of_write(moved, {bytes, bytes + 64}, /*unreachable=*/nullptr);
    was_written_by_host(moved);
    is_held_alone(moved);
    set_promise(moved, round % 2 ? Promise::NoReads : Promise::None);
    if (thread % 2) resize_storage(moved, 128);

    const size_t size = size_t{1} << random() % 23;
    auto* block = static_cast<char*>(pool::allocate(0, size));
    block[0] = block[size - 1] = static_cast<char>(thread);
    if (random() % 16 == 0) pool::empty_cache();
    if (random() % 16 == 0) pool::snapshot();
    if (random() % 16 == 0) adopted_ranges(kDevice);
    TORCH_CHECK(block[0] == thread && block[size - 1] == thread);
    pool::free(block);
    write_cow(thread);
  }
}

}  // namespace

int main() {
  std::vector<std::thread> threads;
  for (int thread = 0; thread < kThreads; ++thread) threads.emplace_back(play, thread);
  for (std::thread& thread : threads) thread.join();
  TORCH_CHECK(pool::stats(0).allocation[0].current == 0, "a block was never freed");
  std::puts("ThreadSanitizer found no race.");
}
