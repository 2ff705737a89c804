// Notices the writes that show on the other side of a move, for SharedWriteWarning.
//
// A device write passes through the bridge, which asks who else shows those bytes. A host write
// passes nowhere, but it moves on the version counter that the two sides share. So a device storage
// remembers that counter, and looks at it whenever it is used.
#pragma once

#include <c10/core/TensorImpl.h>

#include "base/byte_range.h"

namespace unimem {

// Who else sees a write.
enum class Witness {
  None,
  CpuResult,     // A `.cpu()` result sees a device write.
  OtherTensor,   // A move's source, or another move's result, does.
  Itself,        // Other elements of the moved tensor do, which a copy would have kept apart.
  DeviceTensor,  // A device tensor sees a host write.
};

struct WatchedMove {
  const c10::Storage& source;
  const c10::Storage& result;
  ByteRange range;
  bool repeats;  // Several elements lie at one address.
  const c10::VariableVersion& version;
};

// Keeps neither side alive.
void watch(const WatchedMove& move);

// For a device write to `written`. Each witness is reported once. `unreachable` is a storage that
// lives on, but that the program cannot look at.
Witness witness_of_write(const c10::Storage& storage, ByteRange written,
                         const c10::StorageImpl* unreachable);

// Says that `version` is about to move on by one, for another reason than a host write.
void excuse_version(const c10::Storage& storage, const c10::VariableVersion& version);

// For a use of a device storage: whether the host has written it since a move or the latest look.
bool was_written_by_host(const c10::Storage& storage);

}  // namespace unimem
