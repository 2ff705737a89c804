#include "engines/side_work.h"

#include <c10/util/ScopeExit.h>

#include <list>

#include "base/locks.h"
#include "base/pending.h"
#include "base/scoped.h"
#include "engines/engine.h"
#include "engines/link.h"
#include "engines/native_results.h"
#include "engines/queue.h"
#include "storage/gpu_blocks.h"

namespace unimem {
namespace {

constexpr size_t kMostSideWork = 256;  // Each keeps its bytes alive.

auto* side_work = new std::list<std::shared_ptr<SideWork>>();  // Guarded by Lock::Queue.
using pending::side_work_count;

// One stays listed until the stream waits for it, so that no other thread's kernel gets ahead.
void join_if(c10::function_ref<bool(const SideWork&)> is_wanted) {
  thread_local bool is_joining = false;  // A launch may synchronize.
  if (side_work_count == 0 || is_joining) [[likely]]
    return;
  const Scoped once(is_joining, true);
  std::vector<std::shared_ptr<SideWork>> wanted;
  for (const std::lock_guard lock(mutex_for(Lock::Queue)); const auto& work : *side_work) {
    if (is_wanted(*work)) wanted.push_back(work);
  }
  for (const std::shared_ptr<SideWork>& work : wanted) {
    const auto unlist = c10::make_scope_exit([&] {
      const std::lock_guard lock(mutex_for(Lock::Queue));
      side_work_count -= side_work->remove(work);
      last_write_to_host = pending::queued.load();
    });
    const queue::Launch waiting(work->engine);
    const NativeResults captured(running_capture ? &work->engine : nullptr, c10::kCPU);
    work->engine.on_its_stream(work->block_stream);
  }
}

}  // namespace

void add_side_work(std::shared_ptr<SideWork> work) {
  if (side_work_count >= kMostSideWork) join_side_work();
  const std::lock_guard lock(mutex_for(Lock::Queue));
  side_work->push_back(std::move(work));
  ++side_work_count;
}

void join_side_work() {
  join_if([](const SideWork&) { return true; });
}

void join_side_work(const SideWork* wanted) {
  join_if([&](const SideWork& work) { return &work == wanted; });
}

void join_side_work(const c10::StorageImpl& storage) {
  join_if([&](const SideWork& work) {
    return std::ranges::count(work.storages, &storage, &c10::Storage::unsafeGetStorageImpl) > 0;
  });
}

void forget_side_work() {
  side_work = new std::list<std::shared_ptr<SideWork>>();
  side_work_count = 0;
}

}  // namespace unimem
