#include "storage/ranking.h"

#include <c10/util/flat_hash_map.h>

#include <ranges>
#include <set>

namespace unimem::ranking {
namespace {

using Rank = GpuBlock::Rank;
using Entry = std::pair<uint64_t, GpuBlock*>;
// Ties go by age and not by address, so that each run of a program has the same traffic.
using Order =
    std::set<Entry, decltype([](const Entry& a, const Entry& b) {
               return std::pair(a.first, a.second->number) < std::pair(b.first, b.second->number);
             })>;

// A first eviction pins the host's pages. So blocks that have streamed before go on doing so,
// unless they are needed this much sooner.
constexpr double kLoyalty = 8, kCostOfPinning = 20;
constexpr size_t kLargeIsOneIn = 16;
// A layer's weights differ in size, and few of them leave a place that fits the next.
constexpr int kCandidatesOfAKind[Rank::kKinds] = {24, 4, 8, 4};

// Guarded by Lock::Ownership, but for the first.
std::atomic<bool> is_ranking{false};
// Each kind by the time of the next use, and those that are overdue by that of the last.
auto& expected = *new std::array<Order, Rank::kKinds>();
auto& overdue = *new std::array<Order, Rank::kKinds>();
auto& deadlines = *new Order();
auto& waiting = *new ska::flat_hash_set<GpuBlock*>();
size_t small_below = 0, large_above = 0;
uint64_t next_thorough_look = 0;

const UseTimes& uses_of(const GpuBlock& block) {
  return block.replica_of ? block.replica_of->uses : block.uses;
}

Order& order_of(const Rank& rank) {
  return (rank.is_expected ? expected : overdue)[rank.kind];
}

void take_out(GpuBlock& block) {
  if (!block.rank) return;
  const Rank rank = *std::exchange(block.rank, std::nullopt);
  order_of(rank).erase({rank.time, &block});
  if (rank.is_expected) deadlines.erase({rank.deadline, &block});
}

void put_in(GpuBlock& block) {
  const UseTimes& uses = uses_of(block);
  Rank& rank = block.rank.emplace();
  const UseTimes::Forecast next = uses.next_use();
  rank.deadline = next.deadline;
  rank.is_expected = rank.deadline > UseTimes::clock;
  const bool is_unwieldy =
      block.nbytes < small_below || (rank.is_expected && block.nbytes > large_above);
  // Once a model's own state has had to leave, its gradients are no better to keep.
  const bool may_be_passing =
      !block.replica_of && !block.has_been_on_host && !is_writing_back() && !uses.has_looped();
  rank.kind = is_unwieldy || may_be_passing    ? Rank::Last
              : !block.replica_of              ? Rank::OnlyOnGpu
              : block.replica_of->has_streamed ? Rank::Streamed
                                               : Rank::Replica;
  rank.time = rank.is_expected ? next.time : uses.latest();
  order_of(rank).emplace(rank.time, &block);
  if (rank.is_expected) deadlines.emplace(rank.deadline, &block);
}

}  // namespace

bool is_idle(const GpuBlock& block) {
  // The bytes of one that wraps a storage would stay in a graph's pool.
  if (block.given_address || (block.wrapped && block.is_counted)) return false;
  return c10::raw::intrusive_ptr::use_count(const_cast<GpuBlock*>(&block)) == 1;
}

bool is_writing_back() {
  return is_on() && gpu_blocks.written_back_bytes > large_above;
}

bool is_on() {
  return is_ranking.load(std::memory_order_relaxed);
}

bool start(const Ownership&, size_t limit) {
  if (is_ranking.exchange(true)) return false;
  small_below = limit / kSmallIsOneIn, large_above = limit / kLargeIsOneIn;
  gpu_blocks.written_back_bytes = 0;
  next_thorough_look = 0;
  return true;
}

void stop(const Ownership&) {
  if (!is_ranking.exchange(false)) return;
  for (GpuBlock& block : gpu_blocks.listed) take_out(block);
  waiting.clear();
}

void note_use(const Ownership&, GpuBlock& block) {
  if (is_on()) take_out(block), waiting.insert(&block);
}

void remove(const Ownership&, GpuBlock& block) {
  if (is_on()) take_out(block), waiting.erase(&block);
}

void catch_up(const Ownership&, uint64_t mark, bool thoroughly) {
  if (!is_on()) return;
  const auto is_dealt_with = [&](GpuBlock& block) {
    if (!is_idle(block)) return uses_of(block).latest() + 1 < UseTimes::clock;
    put_in(block), block.mark = mark;
    return true;
  };
  ska::flat_hash_set<GpuBlock*> in_use;
  for (GpuBlock* block : waiting) {
    if (!is_dealt_with(*block)) in_use.insert(block);
  }
  waiting = std::move(in_use);
  if (!thoroughly && UseTimes::clock < next_thorough_look) return;
  next_thorough_look = UseTimes::clock + 256 + gpu_blocks.count;
  for (GpuBlock& block : gpu_blocks.listed) {
    if (!block.rank && waiting.count(&block) == 0) is_dealt_with(block);
  }
}

double distance(const GpuBlock& block) {
  constexpr double kCosts[Rank::kKinds] = {1, 1, 2, 16};
  const Rank& rank = *block.rank;
  const double ahead = static_cast<double>(rank.time) - static_cast<double>(UseTimes::clock);
  const double plain = std::max(rank.is_expected ? ahead : -ahead, 1.0) / kCosts[rank.kind];
  const bool would_be_pinned =
      rank.kind == Rank::Replica || (rank.kind == Rank::OnlyOnGpu && !block.has_been_on_host);
  if (!would_be_pinned || !rank.is_expected || expected[Rank::Streamed].empty()) return plain;
  const double streamed = distance(*expected[Rank::Streamed].rbegin()->second);
  return kLoyalty * streamed < plain ? plain : std::min(plain, streamed) / kCostOfPinning;
}

c10::SmallVector<GpuBlock*, 32> candidates(const Ownership&) {
  while (!deadlines.empty() && deadlines.begin()->first <= UseTimes::clock) {
    GpuBlock& late = *deadlines.begin()->second;
    take_out(late), put_in(late);
  }
  c10::SmallVector<GpuBlock*, 32> found;
  const auto add = [&](auto&& order) {
    c10::SmallVector<GpuBlock*> busy;
    int count = 0;
    for (const auto& [time, block] : order) {
      (is_idle(*block) ? (++count, found.push_back(block)) : busy.push_back(block));
      if (count == kCandidatesOfAKind[block->rank->kind]) break;
    }
    for (GpuBlock* block : busy) take_out(*block), waiting.insert(block);
  };
  for (const Order& order : overdue) add(order);
  for (const Order& order : expected) add(std::views::reverse(order));
  std::ranges::stable_sort(found, std::greater(), [](GpuBlock* block) { return distance(*block); });
  return found;
}

}  // namespace unimem::ranking
