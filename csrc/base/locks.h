// The backend's process-wide mutexes. fork() takes them all, so a child never inherits one held.
#pragma once

#include <mutex>

namespace unimem {

// Note [Statics are made before any fork]
// A child that is forked while another thread makes a local static waits for that static forever.
// So whatever the cpu engine needs is made at import, or under one of these locks.

// In locking order: a thread that holds one may only take a later one.
enum class Lock { Ownership, Pool, Engine, Queue, CowRecords, Families, History, Audit, Count };

std::mutex& mutex_for(Lock lock);

// Has fork() call these while it holds every lock. There is room for one pair.
void while_forking(void (*before)(), void (*after)(bool in_child));

}  // namespace unimem
