// Finds the writes to native moves' results by the ops' schemas. See Note [Two ways to see a
// write].
//
// Note [Only ops that write have a kernel in front]
// Every call has the key BackendSelect, and skips it unless its op has a kernel there. We give one
// to each op that writes an argument. Taking a kernel away could fail a call on another thread, so
// one that has nothing left to watch stays, and has only the dispatcher's mask say that it is not
// there.
#pragma once

namespace unimem {

// The kernels are added at the first native move.
void register_native_writes();

}  // namespace unimem
