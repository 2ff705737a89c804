// Notices the first device write to bytes that a live `.cpu()` result still shows.
#pragma once

#include "storage/shared_bytes.h"

namespace unimem {

// Remembers, without keeping it alive, that the CPU storage `view` shows `extent`.
void watch_host_view(const c10::Storage& view, Extent extent);

// Whether a watched view still shows part of `written`. Each view is reported once.
bool write_reaches_host_view(const c10::Storage& storage, Extent written);

}  // namespace unimem
