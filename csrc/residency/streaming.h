// Uploads of bytes that had been evicted, and so will be again.
//
// Note [The next upload's place is made early]
// A block that was freed may still be read by queued kernels, so an upload into it has to wait for
// them. We therefore remember which size came next in the last cycle, and allocate that place
// before this upload's kernel is launched. The next upload then runs on a second stream, beside
// that kernel.
#pragma once

#include "storage/gpu_blocks.h"

namespace unimem::streaming {

// A block with the values of the holder's storage, which is in use. Null if there is no room.
BlockRef upload_again(Engine& engine, c10::StorageImpl& storage, Holder& holder);

// False if no place was being held.
bool give_up_place();

}  // namespace unimem::streaming
