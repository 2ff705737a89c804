// How much memory this process can still take before the system kills it.
#pragma once

#include <cstddef>
#include <string>

namespace unimem {

struct SystemMemory {
  size_t available;
  size_t total;
};

// The machine's figures, or those of the tightest cgroup above this process. `root` is put before
// /proc and /sys, so that tests can supply their own.
SystemMemory system_memory(const std::string& root = "");

}  // namespace unimem
