#pragma once

#include "pool/heap.h"

namespace unimem {

// The error's text: the request, the use, the cache, the limit that was met, and the remedy.
// `cached` is what the cache held before it was dropped, and `room` what the system has left.
std::string describe_out_of_memory(c10::Device device, size_t nbytes, PagePolicy policy,
                                   const Heap& heap, size_t cached, size_t room);

}  // namespace unimem
