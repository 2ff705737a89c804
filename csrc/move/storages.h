// Moves of whole storages, which bypass the dispatcher and so wait for the engine themselves.
#pragma once

#include <c10/core/Storage.h>

namespace unimem {

// A storage on the CPU or on a unimem device, over the same bytes.
c10::Storage retag_storage(c10::Storage storage, c10::Device device);

// A CPU storage over the same bytes, which must only be read. It is no copy in any transfer mode.
c10::Storage storage_to_read(c10::Storage storage);

// See move_to_shared_memory().
void move_storage_to_shared_memory(c10::Storage storage, c10::Storage host);

}  // namespace unimem
