// Who could touch a storage's bytes while a GPU has them, without passing a door.
#pragma once

#include "storage/buffer.h"

namespace unimem {

struct Exposure {
  bool host_reads = false;
  bool host_writes = false;   // With no hook that would tell us first.
  bool others_write = false;  // A native alias may, or a use that has not finished.
};

// It has each CPU storage that shares the bytes tell us of its next write, where that is possible.
Exposure watch_sharers(const Ownership&, c10::StorageImpl& storage);

}  // namespace unimem
