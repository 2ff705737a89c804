#include "native/freeing.h"

#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include <deque>

#include "engines/native_results.h"
#include "native/record.h"

namespace unimem::native {
namespace {

constexpr size_t kMostWaitingBytes = size_t{256} << 20;

struct Freed {
  std::unique_ptr<Record> record;
  std::vector<c10::Event> events = {};  // For the record's streams, which are then cleared.
};
// Guarded by Lock::Ownership. The earliest is first.
auto& freed_records = *new std::deque<Freed>();
size_t waiting_bytes = 0;

bool is_idle(const c10::Stream& stream) {
  const bool can_ask = stream.device_type() != c10::kMPS || internals::kCanQueryMpsStream;
  return can_ask && c10::impl::VirtualGuardImpl(stream.device_type()).queryStream(stream);
}

bool has_passed(Freed& freed, bool waits) try {
  if (freed.record->process != getpid()) {  // A forked child must not call the driver.
    new std::vector(std::move(freed.events));
    return true;
  }
  for (const c10::Stream& stream : std::exchange(freed.record->streams, {})) {
    if (!is_idle(stream)) freed.events.emplace_back(stream.device_type()).record(stream);
  }
  return std::ranges::all_of(freed.events, [&](const c10::Event& event) {
    return event.query() || (waits && (event.synchronize(), true));
  });
} catch (const std::exception&) {
  return true;  // The GPU has failed, or its driver has shut down.
}

void keep(Freed freed, bool as_earliest) {
  const Ownership lock;
  waiting_bytes += freed.record->holder().range.size();
  freed_records.insert(as_earliest ? freed_records.begin() : freed_records.end(), std::move(freed));
}

bool is_a_replaced_slice(const Record& record) {
  const Holder& holder = record.holder();
  return record.is_replaced && record.mapping->is_our_registration() &&
         !holder.range.contains(holder.buffer->range);
}

// It waits while more than `most_left` bytes are left.
void free_in_order(size_t most_left, InKernel in_kernel = InKernel::No) {
  while (open_captures == 0) {
    Ownership lock;
    if (freed_records.empty()) return;
    if (in_kernel == InKernel::Yes && is_a_replaced_slice(*freed_records.front().record)) return;
    Freed freed = std::move(freed_records.front());
    freed_records.pop_front();
    const bool waits = waiting_bytes > most_left;
    waiting_bytes -= freed.record->holder().range.size();
    lock.unlock();
    if (!has_passed(freed, waits)) return keep(std::move(freed), /*as_earliest=*/true);
  }
}

}  // namespace

void free_later(std::unique_ptr<Record> record) noexcept {
  Freed freed{std::move(record)};
  if (is_a_replaced_slice(*freed.record)) return keep(std::move(freed), /*as_earliest=*/false);
  if (open_captures > 0 || !has_passed(freed, /*waits=*/false))
    keep(std::move(freed), /*as_earliest=*/false);
  free_what_has_passed();
}

void free_what_has_passed(InKernel in_kernel) {
  free_in_order(SIZE_MAX, in_kernel);
  if (Ownership lock; waiting_bytes > kMostWaitingBytes) {
    lock.unlock();
    without_gil([=] { free_in_order(kMostWaitingBytes, in_kernel); });
  }
}

void wait_and_free() {
  without_gil([] { free_in_order(0); });
}

}  // namespace unimem::native
