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
size_t room(Engine& engine);  // What we do not hold of that.
void set_cap(size_t nbytes);
// Raises the limit if others have given memory back.
void look_for_more_room(Engine& engine);
// For bytes that do not fit. It does the same now and then.
void note_miss(Engine& engine);
// Lowers the limit to `nbytes`, if it is higher.
void lower_limit(Engine& engine, size_t nbytes);

// As much of `wanted` as the driver has. If that is less, the limit falls. It may wait.
size_t room_for_slab(Engine& engine, size_t wanted);

// From the engine's own allocator. Empty if that refuses, or if the driver would lose its margin.
// They are for the engine's stream, or for an `other`.
c10::DataPtr try_allocate(Engine& engine, size_t nbytes, std::optional<c10::Stream> other = {});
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
// What torch has reserved, and nobody has asked for.
size_t unused_cache(Engine& engine);
// How much the driver is short of its margin now.
size_t lack(Engine& engine);

// The bytes of all of the device's tensors, wherever they are.
size_t wanted_bytes(bool at_peak = false);
// Whether the GPU has room for those, and for `more`.
bool does_all_fit(Engine& engine, size_t more = 0);

// Whether so many more bytes may be pinned. All but an eighth of the host's memory may be.
bool may_pin(Engine& engine, size_t nbytes);

struct Memory {
  size_t free, total;
};
Memory memory_of(Engine& engine);

}  // namespace unimem::budget
