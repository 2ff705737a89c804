// The end of a native move's bytes.
//
// Note [Freed bytes wait for their streams]
// The stock allocator gives a freed block only to later work on the block's own stream, and holds
// it back for any stream that record_stream has named. The host is on no stream. So the bytes keep
// their holder until all of those streams have passed, and a write to the source meanwhile gets a
// copy. Each move and each free looks for bytes that can go, and waits if too many are left.
#pragma once

namespace unimem::native {

// These do nothing while a graph is being captured, which a question to the driver would end.
// A kernel may have taken the old address of a slice that has just got its copy, and not yet have
// been launched. So inside one, such a slice stays mapped.
enum class InKernel : bool { No, Yes };
void free_what_has_passed(InKernel in_kernel = InKernel::No);
void wait_and_free();

}  // namespace unimem::native
