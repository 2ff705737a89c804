// Note [The slot is taken at first use]
// torch has one accelerator, and a named out-of-tree device is it. A bare device index, a stream
// with no device and autograd's streams would then never mean the machine's own GPU. So where
// there is one, it keeps the slot until the program uses unimem. See Note [Some calls are rebound].
#pragma once

#include <optional>

#include "base/scoped.h"

namespace unimem::slot {

// Call it once. `beside_a_gpu` says whether torch may find a GPU of its own.
void take(bool beside_a_gpu);

// Whether torch takes unimem for its accelerator, on this thread and now.
bool is_ours();

// False where take() could not reach torch's question, so that the slot is always ours.
bool is_rebound();

// While one lives, this thread sees unimem in the slot, or what it would see without the import.
class View {
 public:
  explicit View(bool ours);

 private:
  const Scoped<std::optional<bool>> view_;
};

}  // namespace unimem::slot
