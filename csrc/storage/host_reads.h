// Note [Two lazy CPU tensors are observed]
// After a round trip, two CPU storages can stand on the same bytes, and the later gets new ones
// when the earlier is written. A kernel that had already taken its address would go on reading the
// old. So for as long as any such pair lives, we observe every op as the profiler does: its writes
// are prepared before it starts, and what it reads is in use until it ends. Once that has cost the
// process what the copy would, the later storage gets its copy.
#pragma once

#include "storage/buffer.h"

namespace unimem {

// Call it when a Buffer has got a second lazy holder on the host, and when it has lost that.
void observe_host_reads(const Ownership&, Buffer& buffer, bool observe);

}  // namespace unimem
