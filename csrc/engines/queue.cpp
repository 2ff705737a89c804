#include "engines/queue.h"

#include <c10/core/CachingDeviceAllocator.h>
#include <pthread.h>

#include <set>
#include <utility>

#include "base/audit.h"
#include "base/locks.h"
#include "base/pending.h"
#include "engines/budget.h"
#include "engines/engine.h"
#include "engines/kept_bytes.h"
#include "engines/locate.h"
#include "engines/residency.h"
#include "engines/side_work.h"
#include "storage/vacancies.h"

namespace unimem::queue {
namespace {

std::atomic<Engine*> active{nullptr};
std::atomic<Chooser> pending_chooser{nullptr};

std::atomic<Engine*> busy{nullptr};  // Was given the work that is not yet known to be done.
std::atomic<int> launching{0};
std::atomic<bool> forked_from_gpu{false};
using pending::finished, pending::queued;

// These, and `finished`, change under Lock::Queue.
std::atomic<bool> crowded{false};
auto& kept = *new KeptBytes();
auto& lost = *new std::set<const Engine*>();
auto& unreported = *new std::exception_ptr();

// A launch moves `queued` on before it stops counting as `launching`, hence the order.
bool has_work() {
  return launching > 0 || finished < queued;
}

void retire_up_to(uint64_t number) {
  KeptBytes::Released released;  // Dies after the lock.
  const std::lock_guard lock(mutex_for(Lock::Queue));
  finished = std::max(finished.load(), number);
  released = kept.release_up_to(number);
  crowded = false;
}

bool fails_again(Engine& engine) {
  try {
    engine.synchronize();
    return false;
  } catch (const std::exception&) {
    return true;
  }
}

// False if another thread was first.
bool lose(Engine& engine) {
  const std::lock_guard lock(mutex_for(Lock::Queue));
  Engine* expected = &engine;
  active.compare_exchange_strong(expected, nullptr);
  return lost.insert(&engine).second;
}

// See Note [A lost engine].
bool ask(Engine& engine, c10::function_ref<bool()> question) {
  try {
    return is_lost(engine) || question();
  } catch (const std::exception& error) {
    const uint64_t number = queued;
    const bool sticky = fails_again(engine);
    const bool first = sticky && lose(engine);
    retire_up_to(number);
    if (!sticky) throw;
    const std::string_view words = error.what();
    TORCH_CHECK(!first, "The ", c10::DeviceTypeName(engine.device().type(), /*lower_case=*/true),
                " engine failed, and its driver cannot go on in this process: ",
                words.substr(0, words.find('\n')),
                "\nTensors that were written since the last wait may be incomplete, and those that "
                "were only in a GPU's own memory are gone. All others "
                "are intact: you can read and save them, and further ops run on the cpu engine. "
                "To find the op at fault, run again with TORCH_UNIMEM_ENGINE=cpu.");
    return true;
  }
}

void keep(std::shared_ptr<void> bytes, size_t nbytes) {
  if (!has_work()) return;
  const std::lock_guard lock(mutex_for(Lock::Queue));
  kept.keep(++queued, std::move(bytes), nbytes);
  if (kept.is_crowded()) crowded = true;
}

// Null unless results stay in an allocator that has statistics.
c10::DeviceAllocator* keeper_of_results() {
  Engine* engine = active;
  return engine && engine->keeps_results()
             ? dynamic_cast<c10::DeviceAllocator*>(engine->allocator())
             : nullptr;
}

size_t cached() {
  c10::DeviceAllocator* keeper = keeper_of_results();
  if (!keeper) return 0;
  const auto stats = keeper->getDeviceStats(0);
  return stats.reserved_bytes[0].current - stats.allocated_bytes[0].current;
}

void empty_cache() {
  if (c10::DeviceAllocator* keeper = keeper_of_results()) keeper->emptyCache();
  residency::empty_cache();
  const Ownership lock;
  vacancies.clear();
}

pending::WorkingSet working_set() {
  Engine* engine = active;
  if (!engine) return {};
  if (residency::is_on(engine)) {
    const auto [free, total] = budget::memory_of(*engine);
    return {total, total - std::min(total, free), /*is_the_gpus_own=*/true};
  }
  c10::DeviceAllocator* keeper = keeper_of_results();
  const size_t results = keeper ? keeper->getDeviceStats(0).reserved_bytes[0].current : 0;
  return {engine->facts().working_set_bytes, mapped_bytes(*engine) + results};
}

// A child gets finished bytes, and the cpu engine: no GPU driver survives a fork.
void before_fork() {
  try {
    join_side_work();
    synchronize();
  } catch (const std::exception&) {
    const std::lock_guard lock(mutex_for(Lock::Queue));
    unreported = std::current_exception();  // For the parent's next wait.
    ++queued;
  }
}

void in_child() {
  forked_from_gpu = forked_from_gpu || busy || active;
  active = nullptr;
  pending_chooser = nullptr;
  launching = 0;
  forget_side_work();
  finished = queued.load();
}

void watch_forks_and_frees() {
  // Registered after the locks' handlers, so it runs before they are taken.
  [[maybe_unused]] static const int once = pthread_atfork(before_fork, nullptr, in_child);
  static constexpr pending::Hooks hooks{&synchronize, &keep,   &working_set,
                                        &empty_cache, &cached, &join_side_work};
  pending::hooks = &hooks;
}

}  // namespace

Engine* active_engine(int index) {
  if (const auto choose = pending_chooser.load()) [[unlikely]]
    choose(index);
  return active;
}

Engine* chosen_engine() {
  return active;
}

void set_active_engine(Engine* engine) {
  watch_forks_and_frees();
  synchronize();
  active = engine && !is_lost(*engine) ? engine : nullptr;
  pending_chooser = nullptr;
}

void choose_lazily(Chooser chooser) {
  set_active_engine(nullptr);
  pending_chooser = chooser;
}

bool is_lost(const Engine& engine) {
  const std::lock_guard lock(mutex_for(Lock::Queue));
  return lost.contains(&engine);
}

bool is_forked_from_gpu() {
  return forked_from_gpu;
}

Launch::Launch(Engine& engine) {
  if (busy != &engine) {
    synchronize();
    busy = &engine;
  }
  if (crowded && !idle()) synchronize();
  ++launching;
}

Launch::~Launch() {
  ++queued;
  --launching;
}

void synchronize() {
  if (!has_work()) [[likely]]
    return;
  Engine& engine = *busy;
  wait_until(engine, queued, [&] { engine.synchronize(); });
}

bool idle() {
  if (!has_work()) return true;
  Engine& engine = *busy;
  return has_reached(engine, queued, [&] { return engine.idle(); });
}

void note_drained(uint64_t position_before) {
  audit::note_wait();
  retire_up_to(queued == position_before + 1 ? position_before + 1 : position_before);
}

uint64_t position() {
  return queued;
}

void wait_until(Engine& engine, uint64_t position, c10::function_ref<void()> wait) {
  const audit::Span span("wait", audit::Span::Quiet::Yes);
  audit::note_wait();
  has_reached(engine, position, [&] { return wait(), true; });
}

bool has_reached(Engine& engine, uint64_t position, c10::function_ref<bool()> query) {
  if (!ask(engine, query)) return false;
  retire_up_to(position);
  std::unique_lock lock(mutex_for(Lock::Queue));
  const std::exception_ptr error = std::exchange(unreported, nullptr);
  lock.unlock();
  if (error) std::rethrow_exception(error);
  return true;
}

}  // namespace unimem::queue
