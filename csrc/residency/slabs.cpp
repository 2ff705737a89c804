#include "residency/slabs.h"

#include <list>
#include <map>
#include <set>

#include "engines/engine.h"
#include "residency/link.h"

namespace unimem::slabs {
namespace {

constexpr int kMostPiecesToTry = 32;

struct Slab {
  Engine& engine;
  c10::DataPtr bytes;
  size_t nbytes;
  bool is_for_small;

  const char* begin() const { return static_cast<const char*>(bytes.get()); }
};

struct Piece {
  size_t nbytes;
  const Slab* slab;
  GpuBlock* block = nullptr;  // Null if it is free.
  uint64_t mark = 0;          // Of a free one.
};
using Pieces = std::map<const char*, Piece>;

// Guarded by Lock::Ownership. Free pieces stay apart for their marks, and a run joins them.
auto& all_slabs = *new std::list<Slab>();
auto& pieces = *new Pieces();
auto& runs = *new Pieces();
using Shelf = std::pair<const Engine*, bool>;  // The slabs of an engine for small blocks, or not.
auto& runs_by_size = *new std::set<std::tuple<Shelf, size_t, const char*>>();
size_t small_below = 0;

Shelf shelf_of(const Slab& slab) {
  return {&slab.engine, slab.is_for_small};
}

void add_run(const char* begin, const char* end, const Slab* slab) {
  if (begin == end) return;
  runs[begin] = {static_cast<size_t>(end - begin), slab};
  runs_by_size.emplace(shelf_of(*slab), end - begin, begin);
}

ByteRange remove_run(Pieces::iterator run) {
  const auto [begin, piece] = *run;
  runs_by_size.erase({shelf_of(*piece.slab), piece.nbytes, begin});
  runs.erase(run);
  return {begin, begin + piece.nbytes};
}

// The one that `address` lies in.
Pieces::iterator holding(Pieces& among, const char* address) {
  return std::prev(among.upper_bound(address));
}

void split_at(const char* address) {
  auto& [begin, piece] = *holding(pieces, address);
  const size_t before = address - begin;
  if (before == 0 || before >= piece.nbytes) return;
  pieces[address] = {piece.nbytes - before, piece.slab, nullptr, piece.mark};
  piece.nbytes = before;
}

uint64_t mark_of(const char* begin, const char* end) {
  uint64_t mark = 0;
  for (auto piece = holding(pieces, begin); piece != pieces.end() && piece->first < end; ++piece)
    mark = std::max(mark, piece->second.mark);
  return mark;
}

BlockRef cut(const char* begin, size_t nbytes) {
  const char* const end = begin + padded(nbytes);
  const Slab* slab = holding(runs, begin)->second.slab;
  const ByteRange run = remove_run(holding(runs, begin));
  add_run(run.begin, begin, slab), add_run(end, run.end, slab);
  split_at(begin), split_at(end);
  gpu_blocks.free_in_slabs -= nbytes;
  auto block = c10::make_intrusive<GpuBlock>(
      slab->engine, c10::DataPtr(const_cast<char*>(begin), slab->engine.device()), nbytes, true);
  block->is_in_slab = true;
  block->mark = mark_of(begin, end);
  pieces.erase(pieces.find(begin), pieces.lower_bound(end));
  pieces[begin] = {padded(nbytes), slab, block.get()};
  return block;
}

// See Note [Statics are made before any fork].
[[maybe_unused]] const auto hook = return_to_slab = [](const GpuBlock& dying) {
  const Ownership lock;
  const char* begin = static_cast<const char*>(dying.native.get());
  Piece& piece = pieces.at(begin);
  const char* end = begin + piece.nbytes;
  piece.block = nullptr;
  piece.mark = std::min(dying.mark, next_mark());
  gpu_blocks.free_in_slabs += dying.nbytes;
  if (const auto after = runs.find(end); after != runs.end() && after->second.slab == piece.slab)
    end = remove_run(after).end;
  if (begin != piece.slab->begin() && !holding(pieces, begin - 1)->second.block)
    begin = remove_run(holding(runs, begin - 1)).begin;
  add_run(begin, end, piece.slab);
};

bool is_on(const Shelf& shelf, auto run) {
  return run != runs_by_size.end() && std::get<0>(*run) == shelf;
}

// `choose` is given the shortest run that is long enough.
BlockRef take(Engine& engine, size_t nbytes, const auto& choose) {
  if (gpu_blocks.free_in_slabs < nbytes) [[likely]]
    return {};
  const Ownership lock;
  for (const Shelf& shelf : {Shelf(&engine, nbytes < small_below), Shelf(&engine, false)}) {
    const auto run = runs_by_size.lower_bound({shelf, padded(nbytes), nullptr});
    if (BlockRef block = is_on(shelf, run) ? choose(run, shelf) : BlockRef()) return block;
  }
  return {};
}

// A block, or all of a free run.
Window part_at(const char* address, Price price) {
  const auto& [begin, piece] = *holding(pieces, address);
  if (piece.block) {
    const Removal removal = price(*piece.block);
    const uint64_t mark = piece.block->mark;
    const bool is_copied = removal.is_a_move || !piece.block->replica_of;
    return {begin, begin + piece.nbytes, removal.cost,
            mark,  is_copied ? mark : 0, removal.is_a_move};
  }
  const auto& [first, run] = *holding(runs, address);
  return {first, first + run.nbytes, 0};
}

Window joined(const Window& a, const Window& b) {
  return {std::min(a.begin, b.begin),
          std::max(a.end, b.end),
          a.cost + b.cost,
          std::max(a.mark, b.mark),
          std::max(a.mark_of_copied, b.mark_of_copied),
          a.has_moves || b.has_moves};
}

}  // namespace

void add_slab(Engine& engine, c10::DataPtr bytes, size_t nbytes, size_t only_below) {
  const Ownership lock;
  if (only_below > 0) small_below = only_below;
  const Slab& slab = all_slabs.emplace_back(Slab{engine, std::move(bytes), nbytes, only_below > 0});
  pieces[slab.begin()] = {nbytes, &slab, nullptr, next_mark()};
  add_run(slab.begin(), slab.begin() + nbytes, &slab);
  gpu_blocks.free_in_slabs += nbytes;
}

bool release_empty_slabs() {
  std::vector<c10::DataPtr> released;  // They die after the lock.
  const Ownership lock;
  return 0 < std::erase_if(all_slabs, [&](Slab& slab) {
           const auto run = runs.find(slab.begin());
           if (run == runs.end() || run->second.nbytes != slab.nbytes) return false;
           pieces.erase(pieces.find(slab.begin()), pieces.lower_bound(remove_run(run).end));
           gpu_blocks.free_in_slabs -= slab.nbytes;
           return released.push_back(std::move(slab.bytes)), true;
         });
}

BlockRef take_for_kernel(Engine& engine, size_t nbytes) {
  return take(engine, nbytes, [&](auto run, const Shelf&) {
    return cut(std::get<2>(*run) + std::get<1>(*run) - padded(nbytes), nbytes);
  });
}

BlockRef take_for_copy(Engine& engine, size_t nbytes, uint64_t latest) {
  return take(engine, nbytes, [&](auto run, const Shelf& shelf) {
    for (int left = kMostPiecesToTry; left > 0 && is_on(shelf, run); ++run) {
      const char* begin = std::get<2>(*run);
      const char* const end = begin + std::get<1>(*run);
      for (auto piece = pieces.find(begin); left > 0 && begin + nbytes <= end; ++piece) {
        const char* const after = piece->first + piece->second.nbytes;
        if (piece->second.mark > latest) begin = after, --left;
        if (begin + nbytes <= after) return cut(begin, nbytes);
      }
    }
    return BlockRef();
  });
}

bool may_hold(const Ownership&, const GpuBlock& neighbour, const Engine& engine, size_t nbytes) {
  if (!neighbour.is_in_slab || &neighbour.engine != &engine) return false;
  const Slab& slab = *pieces.at(static_cast<const char*>(neighbour.address())).slab;
  return !slab.is_for_small || nbytes < small_below;
}

Window window_around(const Ownership&, const void* seed, size_t nbytes, Price price) {
  Window window = part_at(static_cast<const char*>(seed), price);
  const Slab& slab = *holding(pieces, window.begin)->second.slab;
  if (slab.nbytes < padded(nbytes)) return {};
  while (window.size() < padded(nbytes) && window.cost < INFINITY) {
    const size_t lacking = padded(nbytes) - window.size();
    const auto dearness = [&](const Window& side) {
      return side.cost / std::clamp<size_t>(side.size(), 1, lacking);
    };
    const Window before = window.begin > slab.begin() ? part_at(window.begin - 1, price) : Window(),
                 after = window.end < slab.begin() + slab.nbytes ? part_at(window.end, price)
                                                                 : Window();
    window = joined(window, dearness(before) < dearness(after) ? before : after);
  }
  if (window.cost > 0 && window.cost < INFINITY)
    window.mark = std::max(window.mark, mark_of(window.begin, window.end));
  return window;
}

std::vector<const void*> other_seeds(const Ownership&, const Engine& engine, bool with_ends) {
  std::vector<const void*> seeds;
  const Shelf shelf(&engine, false);
  auto run = runs_by_size.lower_bound({shelf, SIZE_MAX, nullptr});
  if (run != runs_by_size.begin() && is_on(shelf, --run)) seeds.push_back(std::get<2>(*run));
  for (const Slab& slab : all_slabs) {
    if (with_ends && shelf_of(slab) == shelf)
      seeds.insert(seeds.end(), {slab.begin(), slab.begin() + slab.nbytes - 1});
  }
  return seeds;
}

Window cheapest_slab(const Ownership& lock, Price price) {
  Window best;
  for (const Slab& slab : all_slabs) {
    const Window whole = window_around(lock, slab.begin(), slab.nbytes, price);
    if (whole.cost < best.cost) best = whole;
  }
  return best;
}

std::vector<BlockRef> claim(const Ownership&, const Window& window) {
  std::vector<BlockRef> blocks;
  for (const char* next = window.begin; next < window.end;) {
    const Piece piece = pieces.at(next);
    blocks.push_back(piece.block ? BlockRef::reclaim_copy(piece.block) : cut(next, piece.nbytes));
    next += piece.nbytes;
  }
  return blocks;
}

}  // namespace unimem::slabs
