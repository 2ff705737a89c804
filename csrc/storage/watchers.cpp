#include "storage/watchers.h"

#include <bit>
#include <map>
#include <unordered_map>

#include "base/flags.h"
#include "base/torch_internals.h"
#include "storage/shared_bytes.h"
#include "storage/visibility.h"

namespace unimem {

// Guarded by Lock::Ownership. References are weak, since taking a strong one can take the GIL.
struct Watchers {
  using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;
  static constexpr size_t kMostCounters = 8;  // Only `.data` makes more than one.

  struct Result {
    Weak storage;
    const char* end;
    bool repeats;
  };

  struct Counter {
    uint32_t number;  // No other has had it.
    c10::VariableVersion version;
    uint32_t explained;  // The value up to which every step is accounted for.
    uint64_t host_writes = 0;

    void catch_up(uint32_t value) {
      if (value <= explained) return;
      explained = value;
      ++host_writes;
    }
    void catch_up() { catch_up(version.current_version()); }
  };

  struct DeviceSide {
    explicit DeviceSide(Weak of) : storage(std::move(of)) {}

    Weak storage;
    c10::SmallVector<std::pair<uint32_t, uint64_t>, 1> seen = {};  // Host writes, by counter.
    bool told_of_origin = false;
  };

  // A move that is not in the tables yet. Many results die before anyone asks.
  struct Latest {
    explicit Latest(const WatchedMove& move)
        : result(move.result.getWeakStorageImpl()), range(move.range), repeats(move.repeats) {}

    Weak result;
    ByteRange range;
    bool repeats;
    std::optional<Weak> follower = {};  // The side that is on the device, if it is to follow
    c10::VariableVersion version = c10::VariableVersion::DISABLED;  // this counter
    uint32_t moved_at = 0;                                          // from this value on.
  };

  std::optional<Latest> latest;
  std::optional<Weak> origin;  // The first move's source, which may show any of the bytes.
  bool origin_is_unreachable = false;
  bool has_unseen_owner = false;
  // By the bit width of their size, then by their start, so that a search meets few that it skips.
  std::multimap<std::pair<int, uintptr_t>, Result> results;
  std::unordered_map<const c10::StorageImpl*, DeviceSide> sides;
  c10::SmallVector<Counter, 1> counters;
  uint32_t counters_made = 0;
  size_t prune_at = 0;

  // A storage that was reallocated has stopped sharing.
  static bool shows(const Weak& storage, const void* data) {
    return !storage.expired() && internals::target_of(storage)->data() == data;
  }

  Counter* find(const c10::VariableVersion& version) {
    for (Counter& counter : counters) {
      if (std::memcmp(&counter.version, &version, sizeof(version)) == 0) return &counter;
    }
    return nullptr;
  }

  Counter* find(uint32_t number) {
    for (Counter& counter : counters) {
      if (counter.number == number) return &counter;
    }
    return nullptr;
  }

  DeviceSide& side_of(const Weak& storage) {
    return sides.try_emplace(internals::target_of(storage), storage).first->second;
  }

  void follow(const Weak& storage, const c10::VariableVersion& version, uint32_t from) {
    Counter* counter = find(version);
    if (!counter) {
      if (counters.size() == kMostCounters) counters.erase(counters.begin());
      counter = &counters.emplace_back(Counter{counters_made++, version, from});
    }
    counter->catch_up(from);
    counter->explained = from;
    auto& seen = side_of(storage).seen;
    const auto is_stale = [&](const auto& old) {
      return old.first == counter->number || !find(old.first);
    };
    seen.erase(std::remove_if(seen.begin(), seen.end(), is_stale), seen.end());
    seen.emplace_back(counter->number, counter->host_writes);
  }

  // Whoever reads the tables calls this first.
  Watchers& settled() {
    if (!latest) return *this;
    if (!latest->result.expired()) {
      prune();
      const ByteRange range = latest->range;
      results.emplace(std::pair<int, uintptr_t>(std::bit_width(range.size()),
                                                reinterpret_cast<uintptr_t>(range.begin)),
                      Result{latest->result, range.end, latest->repeats});
    }
    // A result on the host may be written and dropped, and its source is still changed.
    if (latest->follower && !latest->follower->expired()) {
      follow(*latest->follower, latest->version, latest->moved_at);
    }
    latest.reset();
    return *this;
  }

  // For a move whose source is gone, as in `load().to(device)`, which then never enters the tables.
  // False if somebody has written since.
  bool drop_idle_follower() {
    if (!latest || !latest->follower || latest->version.current_version() != latest->moved_at ||
        !sides.empty()) {
      return false;
    }
    latest->follower.reset();
    latest->version = c10::VariableVersion::DISABLED;
    return true;
  }

  // Only when they have doubled, which keeps a move O(1) on average.
  void prune() {
    if (results.size() < prune_at) return;
    std::erase_if(results, [](const auto& entry) { return entry.second.storage.expired(); });
    std::erase_if(sides, [](const auto& entry) { return entry.second.storage.expired(); });
    prune_at = 2 * results.size() + 4;
  }

  Witness take_results(const c10::Storage& writer, ByteRange written) {
    const auto begin = reinterpret_cast<uintptr_t>(written.begin);
    const auto end = reinterpret_cast<uintptr_t>(written.end);
    Witness found = Witness::None;
    for (auto entry = results.begin(); entry != results.end();) {
      const int width = entry->first.first;
      entry = results.lower_bound({width, begin - std::min(begin, uintptr_t{1} << width)});
      while (entry != results.end() && entry->first < std::pair(width, end)) {
        const Result& result = entry->second;
        const c10::StorageImpl* storage = internals::target_of(result.storage);
        const bool own = storage == writer.unsafeGetStorageImpl();
        const bool live = shows(result.storage, writer.data());
        if (live && (result.end <= written.begin || (own && !result.repeats))) {
          ++entry;
          continue;
        }
        if (live && found != Witness::CpuResult) {
          found = storage->device().is_cpu() ? Witness::CpuResult
                  : own                      ? Witness::Itself
                                             : Witness::OtherTensor;
        }
        entry = results.erase(entry);
      }
      entry = results.lower_bound({width + 1, 0});
    }
    return found;
  }
};

[[gnu::flatten]] void watch(const WatchedMove& move) {
  const bool to_host = move.result.device_type() == c10::kCPU, meant = flags::sharing_is_meant;
  if (move.range.size() == 0 || (meant && !to_host)) return;
  with_shared_bytes(move.result, [&](SharedBytes& bytes) {
    if (move.repeats) bytes.repeated = true;
    if (!bytes.watchers) bytes.watchers = std::make_shared<Watchers>();
    Watchers& all = bytes.watchers->settled();
    Watchers::Latest& latest = all.latest.emplace(move);
    if (meant) return;
    if (!all.origin) {
      all.origin = move.source.getWeakStorageImpl();
      all.has_unseen_owner = is_owned_outside_torch(move.source, bytes);
    }
    if (!move.version.enabled() || !(to_host || move.source.device_type() == c10::kCPU)) return;
    latest.follower = (to_host ? move.source : move.result).getWeakStorageImpl();
    latest.version = move.version;
    latest.moved_at = move.version.current_version();
    bytes.follows_versions = true;
  });
}

Witness witness_of_write(const c10::Storage& storage, ByteRange written,
                         const c10::StorageImpl* unreachable) {
  Witness found = Witness::None;
  if (written.size() == 0 || is_surely_private(storage)) return found;
  with_shared_bytes(storage, [&](SharedBytes& bytes) {
    if (!bytes.watchers) return;
    Watchers& all = bytes.watchers->settled();
    found = all.take_results(storage, written);
    const c10::StorageImpl* origin = all.origin ? internals::target_of(*all.origin) : nullptr;
    if (!origin || origin == storage.unsafeGetStorageImpl()) return;
    all.origin_is_unreachable |= origin == unreachable;
    const bool shown = !all.origin_is_unreachable && Watchers::shows(*all.origin, storage.data());
    if (!shown && !all.has_unseen_owner) return;
    const bool told = std::exchange(all.side_of(storage.getWeakStorageImpl()).told_of_origin, true);
    if (!told && found == Witness::None) found = Witness::OtherTensor;
  });
  return flags::sharing_is_meant && found != Witness::CpuResult ? Witness::None : found;
}

void excuse_version(const c10::Storage& storage, const c10::VariableVersion& version) {
  if (!follows_versions(storage)) return;
  with_shared_bytes(storage, [&](SharedBytes& bytes) {
    if (Watchers::Counter* counter = bytes.watchers->settled().find(version)) {
      counter->catch_up();
      ++counter->explained;
    }
  });
}

[[gnu::flatten]] bool was_written_by_host(const c10::Storage& storage) {
  if (!follows_versions(storage)) return false;
  bool written = false;
  with_owners(storage, [&](const Owners& owners) {
    Watchers& all = *owners.bytes.watchers;
    if (owners.count > 1 || !all.drop_idle_follower()) all.settled();
    if (const auto side = all.sides.find(storage.unsafeGetStorageImpl()); side != all.sides.end()) {
      for (const auto& [number, host_writes] : side->second.seen) {
        Watchers::Counter* counter = all.find(number);
        if (counter) counter->catch_up();
        written |= counter && counter->host_writes != host_writes;
      }
      if (written) side->second.seen.clear();
    }
    if (owners.count > 1) return;
    all.counters.clear();  // Nobody is left to write.
    owners.bytes.follows_versions = false;
  });
  return written && !flags::sharing_is_meant;
}

}  // namespace unimem
