// Two threads on Linux that have a table of descriptors to themselves.
//
// Note [The program never sees our descriptors]
// A daemon closes every descriptor, and a server may need all that its limit allows. So the files
// that we keep open are in a table of their own, which the limit counts apart. One thread runs
// errands there. The other waits for the signal of a lease, and may then wait for Lock::Files.
// Every function here needs that lock held. Neither thread has standard streams.
#pragma once

#include <c10/util/FunctionRef.h>

#include <chrono>
#include <optional>
#include <span>

namespace unimem::keeper {

// The watcher calls this at its start and when it is woken. The result is how long it may sleep.
using Watch = std::optional<std::chrono::milliseconds> (*)();

// False if the threads cannot be had. Their table starts with copies of `inherited`.
bool start(Watch watch, std::span<const int> inherited = {});
// For a forked child, which has neither the threads nor their table.
void forget();

// Runs `errand` where our descriptors are valid, and waits for it. It must not throw.
void run(c10::function_ref<void()> errand);

// Opens the file behind one of our descriptors anew, in the calling thread's table.
int reopen(int ours, int flags);

// Has the descriptor's signals wake the watcher.
bool send_signals_to_watcher(int descriptor);
void wake_watcher();

}  // namespace unimem::keeper
