#include "storage/uses.h"

#include "base/locks.h"
#include "base/pending.h"
#include "storage/gpu_blocks.h"
#include "storage/relocation.h"

namespace unimem {
namespace {

// The uses that have started, by their storage. They are the links of its chains.
class UseTable {
 public:
  Use*& chain_of(const c10::StorageImpl* storage) {
    constexpr uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    return chains_[reinterpret_cast<uintptr_t>(storage) * kGoldenRatio >> shift_];
  }

  void add(Use& use) {
    if (++size_ > chains_.size()) [[unlikely]]
      grow();
    link(use);
  }

  void remove(Use& use) {
    if ((*use.previous = use.next)) use.next->previous = use.previous;
    --size_;
  }

  std::vector<Use*> all() const {
    std::vector<Use*> found;
    for (Use* use : chains_) {
      for (; use; use = use->next) found.push_back(use);
    }
    return found;
  }

 private:
  void link(Use& use) {
    use.previous = &chain_of(use.storage);
    if ((use.next = std::exchange(*use.previous, &use))) use.next->previous = &use.next;
  }

  void grow() {
    const std::vector<Use*> uses = all();
    chains_.assign(2 * chains_.size(), nullptr), --shift_;
    for (Use* use : uses) link(*use);
  }

  std::vector<Use*> chains_ = std::vector<Use*>(256);
  int shift_ = 64 - 8;
  size_t size_ = 0;
};

// Guarded by Lock::Ownership.
auto& use_table = *new UseTable();
size_t exclusive_uses = 0;

void add_uses_of(const c10::StorageImpl* storage, Unfinished& found) {
  for (const Use* use = use_table.chain_of(storage); use; use = use->next) {
    if (use->storage != storage) continue;
    found.fences |= use->group->fence();
    found.has_writer |= use->intent != Intent::Read;
  }
}

void for_sharers(const Holder* holder, c10::function_ref<void(c10::StorageImpl&)> visit) {
  if (!holder || !holder->shares) return;
  for (const Holder& other : holder->buffer->holders) {
    if (&other != holder && other.storage && other.range.overlaps(holder->range))
      visit(*internals::target_of(*other.storage));
  }
}

// Only the forking thread goes on in a child, and no GPU.
void end_others_uses(bool in_child) {
  if (!in_child) return;
  collectives_in_flight = 0;
  std::vector<Uses*> cut_short;
  for (Use* use : use_table.all()) {
    const Fence fence = use->group->fence();
    if (fence == kExport ||
        (fence != kCollective && use->group->thread() == std::this_thread::get_id()))
      continue;
    exclusive_uses -= use->is_exclusive;
    use_table.remove(*use);
    use->previous = nullptr;
    if (fence == kScope) cut_short.push_back(use->group);
  }
  abandon_exchanges_in_child(cut_short);
}

}  // namespace

void Uses::start(const Ownership&) {
  has_started_ = true;
  thread_ = std::this_thread::get_id();
  for (Use& use : list) use.group = this, use_table.add(use);
}

void Uses::make_exclusive(const Ownership&, Use& use) {
  exclusive_uses += !std::exchange(use.is_exclusive, true);
}

void Uses::hand_to(const Ownership&, Fence fence, Collective* collective) {
  fence_ = fence;
  collective_ = collective;
}

void Uses::end(const Ownership&) {
  if (!std::exchange(has_started_, false)) return;
  for (Use& use : list) {
    if (!use.previous) continue;  // A fork has ended it.
    exclusive_uses -= std::exchange(use.is_exclusive, false);
    use_table.remove(use);
  }
}

void note_queued_use(const Ownership&, Buffer& buffer, Intent intent) {
  buffer.queued.until = pending::queued;
  if (intent == Intent::Read) return;
  buffer.queued.written_until = buffer.queued.until;
  buffer.is_written_back = false;
  if (buffer.is_pinned) pending::last_pinned_write = buffer.queued.until;
}

Unfinished own_uses(const Ownership& lock, c10::StorageImpl& storage) {
  Unfinished found;
  add_uses_of(&storage, found);
  if (const Holder* holder = holder_of(lock, storage)) {
    found.queued =
        holder->given_address ? QueuedUses{UINT64_MAX, UINT64_MAX} : holder->buffer->queued;
  } else if (storage.device_type() != c10::kCPU && !is_on_gpu(storage)) {
    found.queued = {pending::queued, pending::queued};
  }
  return found;
}

Unfinished unfinished_uses(const Ownership& lock, c10::StorageImpl& storage) {
  Unfinished found = own_uses(lock, storage);
  for_sharers(holder_of(lock, storage), [&](auto& sharer) { add_uses_of(&sharer, found); });
  return found;
}

Use* find_use(const Ownership&, const c10::StorageImpl& storage,
              c10::function_ref<bool(Use&)> is_wanted) {
  for (Use* use = use_table.chain_of(&storage); use; use = use->next) {
    if (use->storage == &storage && is_wanted(*use)) return use;
  }
  return nullptr;
}

Use* find_any_use(const Ownership&, c10::function_ref<bool(Use&)> is_wanted) {
  for (Use* use : use_table.all()) {
    if (is_wanted(*use)) return use;
  }
  return nullptr;
}

bool any_is_exclusive(const Ownership&) {
  return exclusive_uses > 0;
}

void join_collectives_on(c10::StorageImpl& storage) {
  if (collectives_in_flight.load(std::memory_order_relaxed) == 0) [[likely]]
    return;
  std::vector<std::shared_ptr<Collective>> found;
  Ownership lock;
  const auto note = [&](c10::StorageImpl& used) {
    find_use(lock, used, [&](const Use& use) {
      Collective* work = use.group->collective();
      if (work && work->has_started) found.push_back(work->weak_from_this().lock());
      return false;
    });
  };
  note(storage), for_sharers(holder_of(lock, storage), note);
  lock.unlock();
  for (const std::shared_ptr<Collective>& work : found) {
    if (work) work->join();
  }
}

void register_uses() {
  while_forking(Lock::Ownership, nullptr, &end_others_uses);
}

}  // namespace unimem
