#include "ordering/side_work.h"

#include <c10/util/ScopeExit.h>

#include <list>

#include "base/locks.h"
#include "base/scoped.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/queue.h"
#include "storage/gpu_blocks.h"

namespace unimem {
namespace {

using SideWorks = std::list<std::shared_ptr<SideWork>>;
auto* side_work = new SideWorks();  // Guarded by Lock::Queue.
thread_local bool is_finishing = false;

// The earliest `most`.
SideWorks listed_work(size_t most = SIZE_MAX) {
  if (collectives_in_flight == 0) [[likely]]
    return {};
  const std::lock_guard lock(mutex_for(Lock::Queue));
  return {side_work->begin(), std::next(side_work->begin(), std::min(most, side_work->size()))};
}

}  // namespace

void SideWork::add() {
  // The earliest two, so that a program which awaits none keeps no more than the GPU is behind.
  for (const auto& earlier : listed_work(2)) earlier->end_if_done();
  const std::lock_guard lock(mutex_for(Lock::Queue));
  side_work->push_back(std::static_pointer_cast<SideWork>(shared_from_this()));
  ++collectives_in_flight;
}

// It stays a use until the stream waits for it, so that no other thread's kernel gets ahead.
void SideWork::join() {
  if (!is_ending_) {
    try {
      const queue::Launch waiting(engine_);
      const NativeResults captured(running_capture ? &engine_ : nullptr, c10::kCPU);
      engine_.on_its_stream(block_stream);
    } catch (...) {
      end();
      throw;
    }
    end();
  }
  // Another thread may be handing its uses to the queue. Two that do must not wait for each other.
  while (!has_ended_ && !is_finishing && !queue::is_forked_from_gpu()) let_other_threads_run();
}

void SideWork::end_if_done() {
  try {
    // A query would end a capture.
    if (is_ending_ || possible_captures > 0 || !is_done()) return;
    const NativeResults not_a_kernels = NativeResults::for_ourselves();
    engine_.on_its_stream(block_stream);  // torch lets go of the operands then.
  } catch (const std::exception&) {
    return;  // The error is for whoever joins this work. Our caller may have started other work.
  }
  end();
}

void SideWork::end() {
  if (is_ending_.exchange(true)) return;
  // It may hold a storage last, and no join must wait for that storage's finalizers.
  const auto hand_over = std::exchange(finish, {});
  const auto unlist = c10::make_scope_exit([this, self = shared_from_this()] {
    has_ended_ = true;
    const std::lock_guard lock(mutex_for(Lock::Queue));
    collectives_in_flight -= std::erase(*side_work, self);
  });
  const Scoped finishing(is_finishing, true);
  hand_over();
}

bool SideWork::is_in_open_batch() const {
  return thread_ == std::this_thread::get_id() && !has_started;
}

bool has_open_batch() {
  return std::ranges::any_of(listed_work(), &SideWork::is_in_open_batch);
}

// If one join throws, the others are left to the next wait.
void end_batch() {
  SideWorks batch = listed_work();
  std::erase_if(batch, [](const auto& work) { return !work->is_in_open_batch(); });
  for (const auto& work : batch) work->has_started = true;
  for (const auto& work : batch) work->join();
}

void join_side_work() {
  for (const auto& work : listed_work()) {
    if (work->has_started) work->join();
  }
}

void join_uploads() {
  for (const auto& work : listed_work()) {
    if (work->is_upload) work->join();
  }
}

bool has_collectives_in_flight() {
  return std::ranges::any_of(listed_work(), [](const auto& work) { return !work->is_upload; });
}

void end_finished_side_work() {
  for (const auto& work : listed_work()) work->end_if_done();
}

void forget_side_work() {
  side_work = new SideWorks();
}

}  // namespace unimem
