// Note [Two lazy CPU tensors are observed]
// After a round trip, two CPU storages can stand on the same bytes, and the later gets new ones
// when the earlier is written. A kernel that had already taken its address would go on reading the
// old. So for as long as any such pair lives, we observe every op as the profiler does: its writes
// are prepared before it starts, and what it reads is in use until it ends. Once that has cost the
// process what the copy would, the later storage gets its copy.
//
// The result of a native move and its living source are such a pair too, but only in a program with
// other threads: nothing else could write one while an op is reading the other.
#pragma once

#include "storage/buffer.h"

namespace unimem {

// Call it when a Buffer has got a second lazy holder on the host, and when it has lost that.
void observe_twins(const Ownership&, Buffer& buffer, bool has_twins);
// The same when its native holders, or those on the host, have changed in number.
void observe_natives(const Ownership&, Buffer& buffer);

inline std::atomic<bool> has_other_threads{false};
// Call it before such a thread's first op.
void note_other_threads();

// The holder behind a native move's result, or null. native/writes.h sets it.
inline Holder* (*holder_of_native)(const Ownership&, c10::StorageImpl& storage) = nullptr;

}  // namespace unimem
