#include "residency/budget.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/Logging.h>

#include "engines/native_results.h"
#include "mapping/locate.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "pool/system_memory.h"
#include "storage/ranking.h"

namespace unimem::budget {
namespace {

// With it, 256 MiB remain when kernels have been loaded between two looks.
constexpr size_t kFullMargin = 288 * kMiB, kSmallestGpuWithFullMargin = 4096 * kMiB;
constexpr size_t kHolesAreOneIn = 100;       // The allocator's rounding, and libraries' workspaces.
constexpr int64_t kMostUnseen = 128 * kMiB;  // Other programs take memory too.
constexpr size_t kMissesBetweenLooks = 256;

std::atomic<size_t> cap{SIZE_MAX};
std::atomic<size_t> ours{0};  // What the GPU has for us, as far as we know.
std::atomic<bool> has_looked{false};
std::atomic<size_t> misses{0};
// What the program's native tensors held of the GPU when `ours` was last set.
std::atomic<size_t> native_back_then{0};
// At the latest look: what torch had reserved, and what the driver had beyond its margin.
std::atomic<int64_t> reserved_back_then{0}, spare_back_then{0};
std::atomic<int64_t> surely_spare{0};  // That, less all that torch may have reserved since.

c10::DeviceAllocator& cache_of(Engine& engine) {
  return dynamic_cast<c10::DeviceAllocator&>(*engine.allocator());
}

int64_t reserved_bytes(Engine& engine) {
  return cache_of(engine).getDeviceStats(engine.device().index()).reserved_bytes[0].current;
}

size_t native_bytes(Engine& engine) {
  const auto stats = cache_of(engine).getDeviceStats(engine.device().index());
  const auto allocated = static_cast<size_t>(stats.requested_bytes[0].current);
  return allocated - std::min(allocated, gpu_blocks.held_bytes());
}

// What the driver has beyond its margin. It may be negative.
int64_t look(Engine& engine) {
  reserved_back_then = reserved_bytes(engine);
  const auto [free, total] = memory_of(engine);
  const size_t margin =
      kFullMargin * std::min(total, kSmallestGpuWithFullMargin) / kSmallestGpuWithFullMargin;
  spare_back_then = static_cast<int64_t>(free - margin);
  surely_spare = std::min(spare_back_then.load(), kMostUnseen);
  return spare_back_then;
}

int64_t holes(Engine& engine) {
  return static_cast<int64_t>(engine.total_memory / kHolesAreOneIn);
}

}  // namespace

WithoutLoggedWarnings::WithoutLoggedWarnings() {
  constexpr int kErrors = 2;
  const std::lock_guard lock(mutex_for(Lock::Audit));
  if (open_++ > 0) return;
  level_ = std::exchange(FLAGS_caffe2_log_level, std::max(FLAGS_caffe2_log_level, kErrors));
}

WithoutLoggedWarnings::~WithoutLoggedWarnings() {
  const std::lock_guard lock(mutex_for(Lock::Audit));
  if (--open_ == 0) FLAGS_caffe2_log_level = level_;
}

size_t limit(Engine& engine) {
  if (!has_looked) [[unlikely]] {
    ours = std::max<int64_t>(look(engine) - holes(engine), 0);
    native_back_then = native_bytes(engine);
    has_looked = true;
  }
  return std::min(cap.load(), ours.load());
}

size_t room(Engine& engine) {
  return limit(engine) - std::min(limit(engine), gpu_blocks.held_bytes());
}

void set_cap(size_t nbytes) {
  cap = nbytes;
}

// Only memory that is free now counts, so this causes no refusal.
void look_for_more_room(Engine& engine) {
  const bool has_slabs = ranking::is_on();  // They have no holes.
  const int64_t usable = look(engine) - holes(engine) / (has_slabs ? 4 : 1);
  if (usable <= (has_slabs ? std::max<int64_t>(holes(engine) / 8, 10 * kMiB) : 2 * holes(engine)) ||
      gpu_blocks.held_bytes() + usable <= ours)
    return;
  ours = gpu_blocks.held_bytes() + usable;
  native_back_then = native_bytes(engine);
}

void note_miss(Engine& engine) {
  // Freed native tensors stay in torch's cache, where the driver does not count them as free.
  const size_t before = native_back_then, now = before ? native_bytes(engine) : 0;
  if (now < before) native_back_then = now, ours += before - now;
  if (++misses % kMissesBetweenLooks == 0) look_for_more_room(engine);
}

void lower_limit(Engine& engine, size_t nbytes) {
  ours = std::min(ours.load(), nbytes);
  native_back_then = native_bytes(engine);
}

size_t room_for_slab(Engine& engine, size_t wanted) {
  // torch asks the driver for a multiple of 2 MiB, and for 20 if it is asked for less than 10.
  const auto spare = [&]() -> size_t {
    const size_t found =
        std::max<int64_t>(look(engine) - holes(engine) / 4, 0) / (2 * kMiB) * 2 * kMiB;
    return std::min(found, wanted) < 10 * kMiB && wanted > kMiB && found < 20 * kMiB ? 0 : found;
  };
  size_t found = spare();
  if (found + limit(engine) / 128 < wanted) release_cache(engine), found = spare();
  if (found < wanted) lower_limit(engine, gpu_blocks.held_bytes() + found);
  return std::min(found, wanted);
}

c10::DataPtr try_allocate(Engine& engine, size_t nbytes, std::optional<c10::Stream> other) try {
  const auto allocate = [&] {
    if (!other) return allocate_natively(engine, nbytes);
    const NativeResults not_a_kernels = NativeResults::for_ourselves();
    const c10::StreamGuard current(*other);
    return engine.allocator()->allocate(nbytes);
  };
  const size_t largest_segment = nbytes + (nbytes <= kMiB ? 2 : 20) * kMiB;
  if ((surely_spare -= static_cast<int64_t>(largest_segment)) >= 0) [[likely]]
    return allocate();
  const WithoutLoggedWarnings quiet;
  c10::DataPtr bytes = allocate();
  if (reserved_bytes(engine) != reserved_back_then) look(engine);
  surely_spare = std::min(spare_back_then.load(), kMostUnseen);
  return spare_back_then >= 0 ? std::move(bytes) : c10::DataPtr();
} catch (const c10::OutOfMemoryError&) {
  return {};
}

void note_other_allocation() {
  surely_spare = -1;
}

void release_cache(Engine& engine) {
  if (possible_captures == 0) cache_of(engine).emptyCache();  // Its wait would end a capture.
  surely_spare = reserved_back_then = -1;
}

size_t unused_cache(Engine& engine) {
  const auto stats = cache_of(engine).getDeviceStats(engine.device().index());
  return stats.reserved_bytes[0].current - stats.requested_bytes[0].current;
}

size_t lack(Engine& engine) {
  return std::max<int64_t>(-look(engine), 0);
}

size_t wanted_bytes(bool at_peak) {
  size_t nbytes = 0;
  for (c10::DeviceIndex index = 0; index < device_count(); ++index) {
    const auto allocated = pool::stats(index).allocated_bytes[0];
    nbytes += at_peak ? allocated.peak : allocated.current;
  }
  return nbytes;
}

bool does_all_fit(Engine& engine, size_t more) {
  return wanted_bytes() + more <= limit(engine);
}

bool may_pin(Engine& engine, size_t nbytes) {
  static const size_t most = system_memory().total / 8 * 7;
  return mapped_bytes(engine) + nbytes <= most;
}

Memory memory_of(Engine& engine) {
  Memory told{0, engine.total_memory};
  bool has_answered = true;
  try {
    std::tie(told.free, told.total) = cache_of(engine).getMemoryInfo(engine.device().index());
  } catch (const std::exception&) {
    has_answered = false;  // Many of Intel's drivers do not.
  }
  const bool is_integrated = engine.facts().integrated;
  if (has_answered && !is_integrated) return told;
  const size_t unreserved = told.total - std::min<size_t>(told.total, reserved_bytes(engine));
  if (!is_integrated) return {unreserved, told.total};
  // Its driver takes the system's page cache for used memory.
  return {std::max(told.free, std::min(unreserved, system_memory().available)), told.total};
}

}  // namespace unimem::budget
