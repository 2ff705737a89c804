// How much memory this process can still take before the system kills it.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>

#include "pool/pages.h"

namespace unimem {

struct SystemMemory {
  size_t available;
  size_t total;
};

// The tightest of the figures of the machine, of the NUMA nodes that the process is confined to,
// and of the cgroups above it.
SystemMemory system_memory();

// Decides whether more pages are available, so that running out is an exception and not
// the OOM killer. It is best effort: other processes take memory too. Not thread-safe.

class AvailableMemory {
 public:
  // The system does not count pages that were handed out but not yet touched. `untouched` finds
  // them, which is slow, and `committed` is a bound on them.
  bool admits(size_t nbytes, size_t committed, c10::function_ref<size_t()> untouched) {
    if (nbytes > allowance_) {
      const SystemMemory memory = system_memory();
      const size_t margin = std::min(memory.total / 32, 128 * kMiB);
      const bool plenty = memory.available > committed + margin + nbytes + kMostAllowance;
      bytes_ = memory.available -
               std::min(memory.available, margin + (plenty ? committed : untouched()));
      if (nbytes > bytes_) return false;
      allowance_ = nbytes + std::min((bytes_ - nbytes) / 8, kMostAllowance);
    }
    allowance_ -= nbytes;
    return true;
  }

  size_t bytes() const { return bytes_; }  // At the latest look.
  void look_again() { allowance_ = 0; }

 private:
  // A look reads several files, so each one covers some later requests too.
  static constexpr size_t kMostAllowance = 64 * kMiB;

  size_t allowance_ = 0;
  size_t bytes_ = 0;
};

}  // namespace unimem
