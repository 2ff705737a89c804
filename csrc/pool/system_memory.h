// How much memory this process can still take before the system kills it.
#pragma once

#include <cstddef>

namespace unimem {

struct SystemMemory {
  size_t available;
  size_t total;
};

// The tightest of the figures of the machine, of the NUMA nodes that the process is confined to,
// and of the cgroups above it.
SystemMemory system_memory();

}  // namespace unimem
