#include "pool/system_memory.h"

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>

#ifdef __APPLE__
#include <mach/mach.h>
#endif

#include "pool/numa.h"
#include "pool/pages.h"

namespace unimem {
namespace {

// Empty if the file is missing or says "max".
std::optional<size_t> read_number(const std::string& path) {
  size_t value = 0;
  return std::ifstream(path) >> value ? std::optional(value) : std::nullopt;
}

// The number after `key` in a file of "key number" lines.
std::optional<size_t> read_field(const std::string& path, const std::string& key) {
  std::ifstream file(path);
  size_t value = 0;
  for (std::string name; file >> name >> value;) {
    if (name == key) return value;
    file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
  }
  return std::nullopt;
}

struct CgroupFiles {
  const char *mount, *limit, *usage, *reclaimable;
};
constexpr CgroupFiles kV2{"/sys/fs/cgroup", "/memory.max", "/memory.current", "inactive_file"};
constexpr CgroupFiles kV1{"/sys/fs/cgroup/memory", "/memory.limit_in_bytes",
                          "/memory.usage_in_bytes", "total_inactive_file"};

void apply_cgroups(const CgroupFiles& files, std::string group, SystemMemory& memory) {
  for (;; group.erase(group.rfind('/'))) {
    const std::string folder = files.mount + group;
    const auto limit = read_number(folder + files.limit);
    if (limit && *limit < memory.total + memory.available) {
      const size_t usable =
          *limit + read_field(folder + "/memory.stat", files.reclaimable).value_or(0);
      const size_t usage = read_number(folder + files.usage).value_or(0);
      memory.total = std::min(memory.total, *limit);
      memory.available = std::min({memory.available, usable - std::min(usable, usage), *limit});
    }
    if (group.find('/') == std::string::npos) return;
  }
}

// Each line is "Node N key: number kB". The kernel can reclaim file pages and some of its own.
void apply_nodes(const std::vector<int>& nodes, SystemMemory& memory) {
  size_t total = 0, available = 0, kib = 0;
  for (const int node : nodes) {
    std::ifstream file("/sys/devices/system/node/node" + std::to_string(node) + "/meminfo");
    for (std::string word, key; file >> word >> word >> key >> kib;) {
      if (key == "MemTotal:") total += kib * kKiB;
      for (const char* usable : {"MemFree:", "Active(file):", "Inactive(file):", "SReclaimable:"}) {
        if (key == usable) available += kib * kKiB;
      }
      file.ignore(std::numeric_limits<std::streamsize>::max(), '\n');
    }
  }
  if (total > 0) memory = {std::min(memory.available, available), std::min(memory.total, total)};
}

#ifdef __APPLE__
const mach_port_t kHost = mach_host_self();
#endif

SystemMemory machine_memory() {
  SystemMemory memory{physical_memory(), physical_memory()};
#ifdef __APPLE__
  // macOS compresses and swaps whatever is not wired.
  vm_statistics64_data_t pages;
  mach_msg_type_number_t count = HOST_VM_INFO64_COUNT;
  if (host_statistics64(kHost, HOST_VM_INFO64, reinterpret_cast<host_info64_t>(&pages), &count) ==
      KERN_SUCCESS) {
    memory.available -= std::min(memory.available, pages.wire_count * base_page_size());
  }
#endif
  const std::string meminfo = "/proc/meminfo";
  if (const auto kib = read_field(meminfo, "MemTotal:")) memory.total = *kib * kKiB;
  if (const auto kib = read_field(meminfo, "MemAvailable:")) memory.available = *kib * kKiB;
  return memory;
}

}  // namespace

SystemMemory system_memory() {
  SystemMemory memory = machine_memory();
  apply_nodes(confining_nodes(), memory);
  std::ifstream groups("/proc/self/cgroup");
  // Each line is "id:controllers:path", and version 2 names no controller.
  for (std::string line; std::getline(groups, line);) {
    const size_t first = line.find(':'), second = line.find(':', first + 1);
    if (second == std::string::npos) continue;
    const std::string controllers = line.substr(first + 1, second - first - 1);
    if (controllers.empty() || controllers.find("memory") != std::string::npos) {
      apply_cgroups(controllers.empty() ? kV2 : kV1, line.substr(second + 1), memory);
    }
  }
  return memory;
}

}  // namespace unimem
