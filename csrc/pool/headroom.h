// Decides whether the system has room for more pages, so that running out is an exception and not
// the OOM killer. It is best effort: other processes take memory too. Not thread-safe.
#pragma once

#include <c10/util/FunctionRef.h>

#include <algorithm>

#include "pool/pages.h"
#include "pool/system_memory.h"

namespace unimem {

class Headroom {
 public:
  // The system does not count pages that were handed out but not yet touched. `untouched` finds
  // them, which is slow, and `committed` is a bound on them.
  bool admits(size_t nbytes, size_t committed, c10::function_ref<size_t()> untouched) {
    if (nbytes > allowance_) {
      const SystemMemory memory = system_memory();
      const size_t margin = std::min(memory.total / 32, 128 * kMiB);
      const bool plenty = memory.available > committed + margin + nbytes + kMostAllowance;
      room_ = memory.available -
              std::min(memory.available, margin + (plenty ? committed : untouched()));
      if (nbytes > room_) return false;
      allowance_ = nbytes + std::min((room_ - nbytes) / 8, kMostAllowance);
    }
    allowance_ -= nbytes;
    return true;
  }

  size_t room() const { return room_; }  // At the latest look.
  void look_again() { allowance_ = 0; }

 private:
  // A look reads several files, so each one covers some later requests too.
  static constexpr size_t kMostAllowance = 64 * kMiB;

  size_t allowance_ = 0;
  size_t room_ = 0;
};

}  // namespace unimem
