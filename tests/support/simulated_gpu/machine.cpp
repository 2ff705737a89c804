#include "machine.h"

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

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

std::atomic<size_t> memory_in_use{0};

std::mutex ranges_mutex;

// By their ends.
std::map<const char*, Range>& ranges() {
  static auto& all = *new std::map<const char*, Range>();
  return all;
}

}  // namespace

void count(Counter counter, int64_t amount) {
  counters[counter] += amount;
}

bool is_set(const char* variable, const char* value) {
  const char* found = std::getenv(variable);
  return found && std::strcmp(found, value) == 0;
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
  static const bool answer = is_set("SIMULATED_GPU_MACHINE", "discrete") || is_hopper() ||
                             is_set("SIMULATED_GPU_MACHINE", "coherent_discrete");
  return answer;
}

bool is_coherent() {
  static const bool answer = is_set("SIMULATED_GPU_MACHINE", "coherent") ||
                             is_set("SIMULATED_GPU_MACHINE", "coherent_discrete");
  return answer;
}

bool is_hopper() {
  static const bool answer = is_set("SIMULATED_GPU_MACHINE", "hopper");
  return answer;
}

size_t total_memory() {
  static const char* const mebibytes = std::getenv("SIMULATED_GPU_MEMORY_MIB");
  return static_cast<size_t>(mebibytes ? std::atoi(mebibytes) : 16384) << 20;
}

size_t free_memory() {
  return total_memory() - memory_in_use;
}

bool take_memory(size_t size) {
  for (size_t used = memory_in_use; size <= total_memory() - used;) {
    if (memory_in_use.compare_exchange_weak(used, used + size)) return true;
  }
  return false;
}

void give_memory_back(size_t size) {
  memory_in_use -= size;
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

bool crosses_an_edge(const void* host_or_device, size_t size) {
  const char* host = host_address(host_or_device);
  const std::lock_guard lock(ranges_mutex);
  const auto next = ranges().upper_bound(host);
  if (next == ranges().end() || next->second.host >= host + size) return false;
  return next->second.host > host || next->first < host + size;
}

char* host_address(const void* host_or_device) {
  return reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(host_or_device) & ~kElsewhere);
}

void* device_address(const void* host) {
  const Memory kind = range_at(host).kind;
  const bool elsewhere = kind == Memory::Device
                             ? is_discrete()
                             : kind == Memory::Registered && !is_coherent() && !is_hopper();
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
