#include "base/audit.h"

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "base/locks.h"

namespace unimem::audit {

struct Span::State {
  Activity own, with_inner;
  State* outer;
  Quiet quiet;
  int exceptions = std::uncaught_exceptions();
};

namespace {

std::atomic<const Listener*> listener{nullptr};
std::atomic<void (*)(const Activity&)> profiler{nullptr};
std::atomic<uint64_t> retags{0}, retagged_bytes{0}, launches{0}, waits{0}, cpu_ops{0};
std::atomic<uint64_t> uploaded_bytes{0}, downloaded_bytes{0}, registrations{0};
std::atomic<uint64_t> crossed[static_cast<size_t>(Crossing::Count)];
thread_local Span::State* innermost = nullptr;
using Copies = std::vector<std::pair<std::string_view, size_t>>;
auto& unflushed = *new Copies();  // Guarded by Lock::Audit.

void update_wants() {
  const std::lock_guard lock(mutex_for(Lock::Audit));
  const Listener* current = listener;
  spans_are_wanted = profiler || (current && current->on_op);
}

void add_to_spans(c10::function_ref<void(Activity&)> add) {
  if (!spans_are_wanted.load(std::memory_order_relaxed) || !innermost) return;
  add(innermost->own);
  for (Span::State* span = innermost; span; span = span->outer) add(span->with_inner);
}

void count(std::atomic<uint64_t>& total, uint64_t Counts::* field, uint64_t amount = 1) {
  total += amount;
  add_to_spans([&](Activity& activity) { activity.counts.*field += amount; });
}

void notify(std::string_view reason, size_t nbytes, bool stoppable) {
  if (nbytes == 0) return;
  if (const Listener* current = listener) current->on_copy(reason, nbytes, stoppable);
  add_to_spans([&](Activity& activity) {
    activity.copied_bytes += nbytes;
    activity.why_copied = reason;
  });
}

}  // namespace

void set_listener(const Listener* replacement) {
  listener = replacement;
  update_wants();
}

void set_profiler(void (*record)(const Activity&)) {
  profiler = record;
  update_wants();
}

void Span::open(std::string_view name, Quiet quiet) {
  innermost = state_ = new State{{name}, {name}, innermost, quiet};
}

void Span::close() {
  const std::unique_ptr<State> state(state_);
  innermost = state->outer;
  state->own.end = state->with_inner.end = Activity::Clock::now();
  if (const auto record = profiler.load()) record(state->own);
  const Listener* current = listener;
  const bool unwinding = std::uncaught_exceptions() > state->exceptions;
  if (current && current->on_op && !innermost && state->quiet == Quiet::No && !unwinding) {
    current->on_op(state->with_inner);
  }
}

bool is_observed() {
  return listener.load(std::memory_order_relaxed) ||
         spans_are_wanted.load(std::memory_order_relaxed);
}

Counts counts() {
  return {retags,  retagged_bytes, launches,         waits,
          cpu_ops, uploaded_bytes, downloaded_bytes, registrations};
}

void note_crossing(Crossing why, size_t nbytes) {
  if (!is_observed()) return;
  crossed[static_cast<size_t>(why)] += nbytes;
  if (why <= Crossing::CopyToGpu) {
    count(uploaded_bytes, &Counts::uploaded_bytes, nbytes);
  } else if (why <= Crossing::Eviction) {
    count(downloaded_bytes, &Counts::downloaded_bytes, nbytes);
  }
}

std::map<std::string, uint64_t> crossings() {
  constexpr const char* words[] = {
      "uploaded for a kernel",
      "uploaded again, after making room",
      "uploaded at every op, since the host can write them unseen",
      "uploaded by a copy",
      "downloaded by a move, a copy or a save",
      "downloaded for good, since the host touches them",
      "downloaded to make room",
      "used in the host's memory: shared, looked up, or with no room",
  };
  static_assert(std::size(words) == std::size(crossed));
  std::map<std::string, uint64_t> found;
  for (size_t i = 0; i < std::size(words); ++i) found[words[i]] = crossed[i];
  return found;
}

void note_retag(c10::function_ref<size_t()> nbytes) {
  if (!is_observed()) return;
  count(retags, &Counts::retags);
  count(retagged_bytes, &Counts::retagged_bytes, nbytes());
}

void note_cpu_op() {
  if (is_observed()) [[unlikely]]
    count(cpu_ops, &Counts::cpu_ops);
}

void note_wait() {
  if (is_observed()) count(waits, &Counts::waits);
}

void note_registration() {
  if (is_observed()) count(registrations, &Counts::registrations);
}

void note_launch() {
  if (is_observed()) count(launches, &Counts::launches);
}

void note_kernels(bool on_a_gpu) {
  add_to_spans([&](Activity& span) { ++(on_a_gpu ? span.counts.launches : span.counts.cpu_ops); });
}

void note_fallback(std::string_view op, std::string_view reason) {
  if (const Listener* current = listener) current->on_fallback(op, reason);
  add_to_spans([&](Activity& activity) { activity.why_on_the_cpu = reason; });
}

void note_copy(std::string_view reason, size_t nbytes) {
  notify(reason, nbytes, /*stoppable=*/true);
}

void note_unstoppable_copy(std::string_view reason, size_t nbytes) {
  notify(reason, nbytes, /*stoppable=*/false);
}

void note_copy_later(std::string_view reason, size_t nbytes) {
  if (!listener) return;
  const std::lock_guard lock(mutex_for(Lock::Audit));
  unflushed.emplace_back(reason, nbytes);
}

void flush() {
  std::unique_lock lock(mutex_for(Lock::Audit));
  const Copies copies = std::exchange(unflushed, {});
  lock.unlock();
  for (const auto& [reason, nbytes] : copies) note_unstoppable_copy(reason, nbytes);
}

}  // namespace unimem::audit
