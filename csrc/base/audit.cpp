#include "base/audit.h"

#include <atomic>
#include <utility>
#include <vector>

#include "base/locks.h"

namespace unimem::audit {
namespace {

std::atomic<const Listener*> listener{nullptr};
std::atomic<uint64_t> retags{0}, retagged_bytes{0}, launches{0}, waits{0}, cpu_ops{0};
thread_local std::string_view copy_reason;
auto& unflushed = *new std::vector<size_t>();  // Guarded by Lock::Audit.

void notify(std::string_view reason, size_t nbytes, bool stoppable) {
  const Listener* current = listener;
  if (current && nbytes > 0) current->on_copy(reason, nbytes, stoppable);
}

}  // namespace

void set_listener(const Listener* replacement) {
  listener = replacement;
}

Counts counts() {
  return {retags, retagged_bytes, launches, waits, cpu_ops};
}

void note_retag(c10::function_ref<size_t()> nbytes) {
  if (!listener.load(std::memory_order_relaxed)) return;
  ++retags;
  retagged_bytes += nbytes();
}

void note_cpu_op() {
  if (listener.load(std::memory_order_relaxed)) ++cpu_ops;
}

void note_wait() {
  if (listener.load(std::memory_order_relaxed)) ++waits;
}

void note_launch() {
  if (listener.load(std::memory_order_relaxed)) ++launches;
}

void note_fallback(std::string_view op, std::string_view reason) {
  if (const Listener* current = listener) current->on_fallback(op, reason);
}

void note_copy(std::string_view reason, size_t nbytes) {
  notify(reason, nbytes, /*stoppable=*/true);
}

void note_unstoppable_copy(std::string_view reason, size_t nbytes) {
  notify(reason, nbytes, /*stoppable=*/false);
}

void note_torchs_cow_copy(size_t nbytes) {
  if (!listener) return;
  const std::lock_guard lock(mutex_for(Lock::Audit));
  unflushed.push_back(nbytes);
}

void flush() {
  std::unique_lock lock(mutex_for(Lock::Audit));
  const std::vector<size_t> copies = std::exchange(unflushed, {});
  lock.unlock();
  for (const size_t nbytes : copies) note_unstoppable_copy(kCopyOnWrite, nbytes);
}

CopyReason::CopyReason(std::string_view reason) : outer_(std::exchange(copy_reason, reason)) {}

CopyReason::~CopyReason() {
  copy_reason = outer_;
}

std::string_view CopyReason::current() {
  return copy_reason;
}

}  // namespace unimem::audit
