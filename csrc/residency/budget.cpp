#include "residency/budget.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/util/Logging.h>

#include "engines/native_results.h"
#include "pool/system_memory.h"
#include "storage/gpu_blocks.h"

namespace unimem::budget {
namespace {

// With it, 256 MiB remain when kernels have been loaded between two looks.
constexpr size_t kFullMargin = 288 * kMiB, kSmallestGpuWithFullMargin = 4096 * kMiB;
constexpr size_t kHolesAreOneIn = 100;       // The allocator's rounding, and libraries' workspaces.
constexpr int64_t kMostUnseen = 128 * kMiB;  // Other programs take memory too.
// A replica above this part of the limit goes last, or the place that weights stream through would
// be as large as the largest of them.
constexpr size_t kLargeIsOneIn = 32;
constexpr size_t kMissesBetweenLooks = 256;

std::atomic<size_t> cap{SIZE_MAX};
std::atomic<size_t> room{0};  // What the GPU has for us, as far as we know.
std::atomic<bool> has_looked{false};
std::atomic<size_t> misses{0};
// What the program's native tensors held of the GPU when `room` was last set.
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
  return allocated - std::min(allocated, gpu_blocks.bytes.load());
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
    room = std::max<int64_t>(look(engine) - holes(engine), 0);
    native_back_then = native_bytes(engine);
    has_looked = true;
  }
  return std::min(cap.load(), room.load());
}

void set_cap(size_t nbytes) {
  cap = nbytes;
}

// Only memory that is free now counts, so this causes no refusal.
void look_for_more_room(Engine& engine) {
  const int64_t usable = look(engine) - holes(engine);
  if (usable <= 2 * holes(engine) || gpu_blocks.bytes + usable <= room) return;
  room = gpu_blocks.bytes + usable;
  native_back_then = native_bytes(engine);
}

void note_miss(Engine& engine) {
  // Freed native tensors stay in torch's cache, where the driver does not count them as free.
  const size_t before = native_back_then, now = before ? native_bytes(engine) : 0;
  if (now < before) native_back_then = now, room += before - now;
  if (++misses % kMissesBetweenLooks == 0) look_for_more_room(engine);
}

void lower_limit(Engine& engine, size_t nbytes) {
  room = std::min(room.load(), nbytes);
  native_back_then = native_bytes(engine);
}

c10::DataPtr try_allocate(Engine& engine, size_t nbytes) try {
  const size_t largest_segment = nbytes + (nbytes <= kMiB ? 2 : 20) * kMiB;
  if ((surely_spare -= static_cast<int64_t>(largest_segment)) >= 0) [[likely]]
    return allocate_natively(engine, nbytes);
  const WithoutLoggedWarnings quiet;
  c10::DataPtr bytes = allocate_natively(engine, nbytes);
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

size_t lack(Engine& engine) {
  return std::max<int64_t>(-look(engine), 0);
}

size_t largest_to_stream(Engine& engine) {
  return limit(engine) / kLargeIsOneIn;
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
