// How many bytes we keep in a GPU's own memory.
//
// Note [The driver keeps a margin]
// The driver needs memory for each kernel at its first launch, and for each library's handle.
// torch's cache would take all of that, since it grows until the driver refuses. So whenever the
// cache has grown we ask the driver what is left, and too little counts as a refusal.
#pragma once

#include <c10/core/Allocator.h>

#include "engines/engine.h"

namespace unimem::budget {

// What the cap, the GPU's size and other programs leave us.
size_t limit(Engine& engine);
void set_cap(size_t nbytes);
// Raises the limit if others have given memory back.
void look_for_more_room(Engine& engine);
// For bytes that do not fit. It does the same now and then.
void note_miss(Engine& engine);
// Lowers the limit to `nbytes`, if it is higher.
void lower_limit(Engine& engine, size_t nbytes);

// From the engine's own allocator. Empty if that refuses, or if the driver would lose its margin.
c10::DataPtr try_allocate(Engine& engine, size_t nbytes);
// torch logs each refusal by the driver, though it is no error to a caller that makes room.
class WithoutLoggedWarnings {
 public:
  WithoutLoggedWarnings();
  ~WithoutLoggedWarnings();

 private:
  static inline int open_ = 0, level_ = 0;  // Guarded by Lock::Audit.
};
// For an allocation that has gone past try_allocate().
void note_other_allocation();
// Has the allocator give back what it has cached, which is a wait.
void release_cache(Engine& engine);
// How much the driver is short of its margin now.
size_t lack(Engine& engine);

// More bytes are too much of the limit to stream.
size_t largest_to_stream(Engine& engine);

struct Memory {
  size_t free, total;
};
Memory memory_of(Engine& engine);

}  // namespace unimem::budget
