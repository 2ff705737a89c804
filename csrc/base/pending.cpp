#include "base/pending.h"

#include <algorithm>
#include <deque>
#include <vector>

#include "base/locks.h"
#include "base/scoped.h"

namespace unimem::pending {
namespace {

constexpr size_t kMostKeptBytes = size_t{256} << 20;
constexpr size_t kOverheadOfKept = size_t{64} << 10;  // Drivers limit the number of mappings.

// torch would cache those anyway, for as many batches as the host is ahead.
constexpr size_t kPinnedCountsOneIn = 8;

struct Kept {
  uint64_t position;
  std::shared_ptr<void> bytes;
  size_t cost;
};
// These, and `finished`, change under Lock::Queue.
auto& kept = *new std::deque<Kept>();
size_t kept_bytes = 0;

}  // namespace

void keep(std::shared_ptr<void> bytes, size_t nbytes, bool is_pinned) {
  if (!has_work()) return;
  const std::lock_guard lock(mutex_for(Lock::Queue));
  kept.push_back({++queued, std::move(bytes),
                  nbytes / (is_pinned ? kPinnedCountsOneIn : 1) + kOverheadOfKept});
  if (nbytes >= kMostKeptBytes / 64) is_worth_asking = true;
  if ((kept_bytes += kept.back().cost) > kMostKeptBytes) is_crowded = true;
}

void retire_up_to(uint64_t position) {
  const Scoped retiring(is_retiring, true);
  std::vector<std::shared_ptr<void>> released;  // Freeing them takes locks, and perhaps the GIL.
  const std::lock_guard lock(mutex_for(Lock::Queue));
  finished = std::max(finished.load(), position);
  for (; !kept.empty() && kept.front().position <= position; kept.pop_front()) {
    kept_bytes -= kept.front().cost;
    released.push_back(std::move(kept.front().bytes));
  }
  is_crowded = false;
}

}  // namespace unimem::pending
