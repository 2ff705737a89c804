#include "pool/heap.h"

#include "pool/segment.h"

namespace unimem {
namespace {

constexpr size_t kLargestSmallBlock = kMiB;
constexpr size_t kLargestRequest = SIZE_MAX >> 2;  // So that rounding up cannot overflow.

PageKind kind_for(bool small, PagePolicy policy) {
  if (policy == PagePolicy::HugeOnly) return PageKind::Huge2M;
  if (policy == PagePolicy::Huge1GOnly) return PageKind::Huge1G;
  return policy == PagePolicy::HugeFirst && !small ? PageKind::Transparent : PageKind::Normal;
}

// Blocks share segments because the kernel limits a process to about 65,000 mappings.
size_t roomy_segment_size(const Arena& arena, size_t size) {
  return round_up(arena.small        ? 4 * kMiB
                  : size < 16 * kMiB ? 64 * kMiB
                                     : size,
                  granule_of(arena.kind));
}

}  // namespace

// Note [The cache's bounds]
// Freed pages stay resident, because faulting them in again costs more than most kernels do.
// Two bounds hold them in check, and both give back the longest-unused pages first:
//   - committed bytes stay within 1.4x the most ever in use plus 96 MiB, so that sizes which
//     keep changing cannot pile up;
//   - cached bytes stay within a quarter of the machine's memory, and of the addresses that an
//     rlimit leaves, since other allocators cannot ask for them.
// What the program reserved comes on top of both.
Block* Heap::allocate(size_t nbytes, PagePolicy policy, IsAvailable is_available) {
  const size_t size = round_up(std::min(nbytes, kLargestRequest), kAlignment);
  Arena& arena = arena_for(size <= kLargestSmallBlock, policy);
  Block* block = nullptr;
  if (auto* quick = quick_list(arena, size); quick && !quick->empty()) {
    block = quick->back();
    quick->pop_back();
  } else if (block = carve(arena, size, is_available); !block) {
    return nullptr;
  }
  block->requested = nbytes;
  unpoison(block->data, nbytes);
  count(*block, true);
  in_use_ += size;
  high_water_ = std::max(high_water_, in_use());
  trim_to(high_water_ + high_water_ * 2 / 5 + 96 * kMiB);
  return block;
}

void Heap::free(Block* block) {
  if (block->counted) {
    count(*block, false);
  } else {
    count_for_host(*block, -1);
  }
  in_use_ -= block->size;
  block->requested = 0;
  poison(block->data, block->size);
  Arena& arena = block->segment->arena;
  if (auto* quick = quick_list(arena, block->size); quick && quick->size() < kQuickListLength) {
    quick->push_back(block);
    return;
  }
  const Segment& segment = *block->segment;
  arena.give_back(block);
  size_t room = physical_memory();
  // Only a whole segment gives addresses back, and a small cache is not worth a system call.
  const size_t cached = committed() - std::min(committed(), in_use() + ledger_.kept);
  if (cached > 32 * kMiB && segment.first->is_whole_segment()) {
    room = std::min(room, std::min(room, room_under_rlimits()) + cached);
  }
  trim_to(in_use() + room / 4);
}

void Heap::set_on_device(Block& block, bool on_device) {
  if (block.counted == on_device) return;
  count(block, on_device);
  count_for_host(block, on_device ? -1 : 1);
}

void Heap::count_moved(size_t before, size_t after) {
  for (const auto& [nbytes, sign] : {std::pair(before, -1), {after, 1}}) {
    if (nbytes == 0) continue;
    const bool small = nbytes <= kLargestSmallBlock;
    add_to_stat(stats().allocation, small, sign);
    for (StatArray* bytes :
         {&stats().allocated_bytes, &stats().requested_bytes, &stats().reserved_bytes}) {
      add_to_stat(*bytes, small, sign * static_cast<int64_t>(nbytes));
    }
  }
}

void Heap::count(Block& block, bool counted) {
  const Arena& arena = block.segment->arena;
  const int64_t sign = counted ? 1 : -1;
  block.counted = counted;
  arena.count(stats().allocation, sign);
  arena.count(stats().allocated_bytes, sign * static_cast<int64_t>(block.size));
  arena.count(stats().requested_bytes, sign * static_cast<int64_t>(block.requested));
}

void Heap::count_for_host(const Block& block, int64_t sign) {
  on_host_ += sign * block.size;
  block.segment->arena.count(stats().reserved_bytes, -sign * static_cast<int64_t>(block.size));
}

bool Heap::reserve(size_t nbytes, bool small, PagePolicy policy, IsAvailable is_available) {
  Arena& arena = arena_for(small, policy);
  if (small != arena.small) return true;  // One arena serves both sizes.
  const size_t size = round_up(std::min(nbytes, kLargestRequest), granule_of(arena.kind));
  Block* block = admits(arena, size, is_available) ? grow(arena, size) : nullptr;
  if (block) arena.keep(block);
  return block;
}

void Heap::empty_cache() {
  for (auto& quick : quick_) {
    for (Block* block : quick) block->segment->arena.give_back(block);
    quick.clear();
  }
  for (const auto& arena : arenas_) arena->release_all();
  high_water_ = in_use();
}

void Heap::retire_hugetlb_arenas() {
  for (const auto& arena : arenas_) {
    if (is_hugetlb(arena->kind)) serving_[static_cast<int>(arena->kind)][arena->small] = nullptr;
  }
}

Segment* Heap::segment_at(const void* address) const {
  for (const auto& arena : arenas_) {
    if (Segment* segment = arena->segment_at(address)) return segment;
  }
  return nullptr;
}

void Heap::for_each_segment(c10::function_ref<void(Segment&)> visit) const {
  for (const auto& arena : arenas_) {
    for (const auto& [base, segment] : arena->segments()) visit(*segment);
  }
}

Arena& Heap::arena_for(bool small, PagePolicy policy) {
  const PageKind kind = kind_for(small, policy);
  small &= kind != PageKind::Huge1G;  // Small blocks do not get a gigabyte of their own.
  Arena*& arena = serving_[static_cast<int>(kind)][small];
  if (!arena) arena = arenas_.emplace_back(std::make_unique<Arena>(ledger_, kind, small)).get();
  return *arena;
}

[[gnu::noinline]] Block* Heap::carve(Arena& arena, size_t size, IsAvailable is_available) {
  Block* const fit = arena.find(size);
  const size_t tight = round_up(size, granule_of(arena.kind));
  const size_t added = fit ? fit->segment->uncommitted(fit->data, size) : tight;
  if (added > 0 && !admits(arena, added, is_available)) return nullptr;
  if (fit) return arena.take(fit, size);
  // Address space, and hugetlb pages, may suffice for the block but not for a roomy segment.
  const size_t roomy = roomy_segment_size(arena, size);
  Block* whole = nullptr;
  if (!is_hugetlb(arena.kind) || fits_limit(roomy)) whole = grow(arena, roomy);
  if (!whole) whole = grow(arena, tight);
  return whole ? arena.take(whole, size) : nullptr;
}

Block* Heap::grow(Arena& arena, size_t size) {
  refusal_ = Refusal::System;
  return arena.grow(size, node);
}

bool Heap::admits(const Arena& arena, size_t added, IsAvailable is_available) {
  refusal_ = fits_limit(added) ? Refusal::Available : Refusal::Fraction;
  return refusal_ != Refusal::Fraction && (is_hugetlb(arena.kind) || is_available(added));
}

Heap::QuickList* Heap::quick_list(const Arena& arena, size_t size) {
  const bool quick = size <= kLargestQuickBlock && arena.kind == PageKind::Normal;
  return quick ? &quick_[size / kAlignment - 1] : nullptr;
}

void Heap::trim_to(size_t committed) {
  while (ledger_.committed > committed + ledger_.kept && !ledger_.idle.empty()) {
    Block* oldest = ledger_.idle.front();
    oldest->segment->arena.release(oldest);
  }
}

}  // namespace unimem
