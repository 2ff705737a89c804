#include "memory/audit.h"

#include <atomic>
#include <utility>

namespace unimem::audit {
namespace {

std::atomic<Listener> listener{nullptr};
std::atomic<uint64_t> retags{0};
thread_local std::string_view copy_reason;

void notify(std::string_view reason, size_t nbytes, bool stoppable) {
  if (const Listener call = listener.load(); call && nbytes > 0) call(reason, nbytes, stoppable);
}

}  // namespace

void set_listener(Listener replacement) {
  listener = replacement;
}

uint64_t retag_count() {
  return retags;
}

void note_retag() {
  if (listener.load(std::memory_order_relaxed)) ++retags;
}

void note_copy(std::string_view reason, size_t nbytes) {
  notify(reason, nbytes, /*stoppable=*/true);
}

void note_unstoppable_copy(std::string_view reason, size_t nbytes) {
  notify(reason, nbytes, /*stoppable=*/false);
}

CopyReason::CopyReason(std::string_view reason) : outer_(std::exchange(copy_reason, reason)) {}

CopyReason::~CopyReason() {
  copy_reason = outer_;
}

std::string_view CopyReason::current() {
  return copy_reason;
}

}  // namespace unimem::audit
