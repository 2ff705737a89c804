#include "ordering/queue.h"

#include <pthread.h>

#include <list>
#include <set>
#include <utility>

#include "base/audit.h"
#include "base/locks.h"
#include "base/pending.h"
#include "base/torch_internals.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/side_work.h"

namespace unimem::queue {
namespace {

std::atomic<Engine*> active{nullptr};
std::atomic<Chooser> pending_chooser{nullptr};

std::atomic<Engine*> busy{nullptr};  // Was given the work that is not yet known to be done.
std::atomic<uint64_t> checked{0};    // The position up to which an engine has reported its errors.
std::atomic<bool> forked_from_gpu{false};
using pending::finished, pending::has_work, pending::launching, pending::queued,
    pending::retire_up_to;

// Guarded by Lock::Queue.
auto& lost = *new std::set<const Engine*>();
auto& unreported = *new std::exception_ptr();
struct Point {
  uint64_t position;
  c10::Event event;
};
using Points = std::list<Point>;
auto* open_points = new Points();

bool fails_again(Engine& engine) {
  try {
    engine.synchronize();
    return false;
  } catch (const std::exception& error) {
    return !internals::is_a_refused_wait(error);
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
    if (internals::is_a_refused_wait(error)) throw;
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

void wait_for_all(void (Engine::*wait)()) {
  const uint64_t position = queued;
  if (!has_work() && (checked >= position || !busy.load()->hides_errors())) [[likely]]
    return;
  Engine& engine = *busy;
  const uint64_t awaited = checked = queued.load();
  wait_until(engine, awaited, [&] { (engine.*wait)(); });
}

// A child gets finished bytes, and the cpu engine: no GPU driver survives a fork. Side work
// is not waited for, since it may need what this process sends later.
void before_fork() {
  try {
    synchronize_device();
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
  pending::UnseenWork::forget_in_child();
  forget_side_work();
  open_points = new Points();
  checked = finished = queued.load();
}

// A loop that never waits would otherwise keep all that it has freed.
void retire_what_is_done(Engine& engine) {
  constexpr size_t kMostPoints = 16;
  if (possible_captures > 0 || !pending::is_worth_asking.exchange(false)) return;
  std::unique_lock lock(mutex_for(Lock::Queue));
  Points points = std::exchange(*open_points, {});
  lock.unlock();
  std::erase_if(points, [&](const Point& point) {
    return point.position <= finished ||
           has_reached(engine, point.position, [&] { return point.event.query(); });
  });
  const uint64_t position = queued;
  if (auto event = points.size() < kMostPoints ? engine.record(/*timed=*/false) : std::nullopt)
    points.push_back({position, std::move(*event)});
  lock.lock();
  open_points->splice(open_points->end(), points);
}

void watch_forks() {
  // Registered after the locks' handlers, so it runs before they are taken.
  [[maybe_unused]] static const int once = pthread_atfork(before_fork, nullptr, in_child);
  pending::synchronize = &synchronize;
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

bool is_choice_pending() {
  return pending_chooser.load();
}

void set_active_engine(Engine* engine) {
  watch_forks();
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
  if (pending::is_worth_asking) [[unlikely]]
    retire_what_is_done(engine);
  if (pending::is_crowded && !idle()) synchronize();
  ++launching;
}

Launch::~Launch() {
  ++queued;
  --launching;
}

void synchronize() {
  wait_for_all(&Engine::synchronize);
}

void synchronize_device() {
  const bool may = possible_captures == 0 && !has_collectives_in_flight();
  wait_for_all(may ? &Engine::synchronize_device : &Engine::synchronize);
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
