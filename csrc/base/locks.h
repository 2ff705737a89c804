// The backend's process-wide mutexes. fork() takes them all, so a child never inherits one held.
#pragma once

#include <functional>
#include <mutex>

namespace unimem {

// Note [Statics are made before any fork]
// A child that is forked while another thread makes a local static waits for that static forever.
// So whatever the cpu engine needs is made at import, or under one of these locks.

// In locking order: a thread that holds one may only take a later one.
enum class Lock { Ownership, Files, Pool, Engine, Queue, History, Audit, Count };

std::mutex& mutex_for(Lock lock);

// Has fork() call these for what `lock` guards, while it holds every lock.
void while_forking(Lock lock, void (*before)(), void (*after)(bool in_child));

// Calls a function without the GIL, whether or not the caller has it. The bindings set it.
inline void (*without_gil)(const std::function<void()>&) = [](const auto& call) { call(); };

// For a thread that polls for another to finish, which may need the GIL for that.
void let_other_threads_run();

}  // namespace unimem
