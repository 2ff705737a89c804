// How much memory this process can still take before the system kills it.
#pragma once

#include <cstddef>
#include <string>

namespace unimem {

struct SystemMemory {
  size_t available;
  size_t total;
};

// The figures of the machine, of a NUMA node, or of a cgroup above this process: the tightest.
SystemMemory system_memory(int node);

// One more than the highest NUMA node that has memory.
int numa_node_count();

// A folder that is put before /proc and /sys, so that tests can supply their own.
void set_system_root_unsafe(const std::string& root);

}  // namespace unimem
