#include "storage/relocation.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <ranges>

#include "base/audit.h"
#include "base/left_in_parent.h"
#include "base/pending.h"
#include "base/scoped.h"
#include "pool/allocators.h"
#include "storage/addresses.h"
#include "storage/gpu_blocks.h"
#include "storage/host_reads.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/write_hook.h"

namespace unimem {
namespace {

// The threads that are waiting for an exchange, which therefore must not wait for them. Guarded by
// Lock::Ownership.
auto& parked_threads = *new std::vector<std::thread::id>();
// The thread in whose kernel this one works, if that is another.
thread_local std::thread::id lending_thread;

bool is_callers(const Use& use) {
  const std::thread::id thread = use.group->thread();
  return use.group->fence() == kScope &&
         (thread == std::this_thread::get_id() || thread == lending_thread);
}

bool is_anothers_exclusive(const Use& use) {
  return use.is_exclusive && !is_callers(use);
}

bool is_running_elsewhere(const Use& use) {
  return use.group->fence() == kScope && !is_callers(use) && !use.is_exclusive &&
         std::ranges::count(parked_threads, use.group->thread()) == 0;
}

void pause_unlocked(Ownership& lock) {
  lock.unlock(), let_other_threads_run(), lock.lock();
}

void pause_parked(Ownership& lock) {
  const std::thread::id ours[] = {std::this_thread::get_id(), lending_thread};
  parked_threads.insert(parked_threads.end(), std::begin(ours), std::end(ours));
  pause_unlocked(lock);
  for (const std::thread::id thread : ours)
    parked_threads.erase(std::ranges::find(parked_threads, thread));
}

// The scopes that go on using the storage are the caller's own, or parked.
void leave_to_scopes(const Ownership& lock, c10::StorageImpl& storage, c10::DataPtr& old,
                     const Uses& claim, std::shared_ptr<c10::DataPtr>& shared) {
  const void* const source = old.get();
  find_use(lock, storage, [&](Use& use) {
    if (use.group == &claim || use.group->fence() != kScope) return false;
    if (use.alias && use.alias->data() == source)
      internals::replace_address(*use.alias, const_cast<void*>(storage.data()));
    if (!shared) shared = std::make_shared<c10::DataPtr>(std::exchange(old, {}));
    use.group->left_behind.push_back(shared);
    return false;
  });
}

Holder* swap_back(const Ownership& lock, Uses::OldBytes& old) {
  c10::StorageImpl& storage = *std::exchange(old.of, nullptr);
  if (Holder* unwritten = holder_of(lock, storage))
    unwritten->storage = old.bytes.getWeakStorageImpl();
  swap_bytes(storage, internals::pointer_of(*old.bytes.unsafeGetStorageImpl()));
  Holder* holder = holder_of(lock, storage);
  if (!holder) return nullptr;
  holder->storage = internals::weak_reference_to(storage);
  if (!holder->shares) watch_writes(lock, *holder, storage);
  return holder;
}

using Clock = std::chrono::steady_clock;
// An op that still has a native result's old bytes may be waiting for the writer, which then
// leaves.
constexpr std::chrono::seconds kPatienceWithReaders{1};

enum class Leaver { Nobody, Writer, Natives };

// For a CPU storage that is to be written. See Note [The writer gets the copy].
Leaver leaver_beside_natives(const Ownership& lock, const Holder& writer,
                             c10::StorageImpl& storage) {
  if (writer.buffer->native_holders == 0 || !ask_natives_to_leave) return Leaver::Nobody;
  const bool may_move = !has_other_threads && internals::references_to(storage) == 1 &&
                        !is_address_known(lock, storage);
  // The reads of backward's own threads are not observed, and a GPU's are safe if the source
  // leaves.
  const bool must_move = !has_other_threads && !is_address_known(lock, storage) &&
                         torch::autograd::get_current_graph_task_id() >= 0;
  Leaver found = Leaver::Nobody;
  for (const Holder& other : writer.buffer->holders) {
    if (!other.is_native() || !other.range.overlaps(writer.range)) continue;
    if (must_move || (other.range.contains(writer.range) && (may_move || other.is_address_known)))
      return Leaver::Writer;
    found = Leaver::Natives;
  }
  return found;
}

std::vector<WeakStorage> others_that_overlap(const Holder& holder) {
  std::vector<WeakStorage> others;
  for (const Holder& other : holder.buffer->holders) {
    if (&other != &holder && other.range.overlaps(holder.range) && other.storage) {
      others.push_back(*other.storage);
    }
  }
  return others;
}

}  // namespace

void swap_bytes(c10::StorageImpl& storage, c10::DataPtr& bytes) {
  c10::DataPtr old(const_cast<void*>(storage.data()), internals::context_of(storage).get(),
                   internals::deleter_of(storage), storage.device());
  internals::replace_address(storage, bytes.get());
  internals::replace_context(storage, bytes.release_context(), bytes.get_deleter());
  bytes = std::move(old);
}

bool exchange_bytes(c10::StorageImpl& storage, const Exchange& how) {
  c10::DataPtr bytes;  // These die after the lock.
  std::shared_ptr<c10::DataPtr> left_behind;
  c10::Storage old;
  Uses claim;
  bool is_uncounted = false;
  const auto count_again = c10::make_scope_exit([&] {
    if (!is_uncounted) return;
    const Ownership held;
    set_counted(held, holder_of(held, storage), true);
  });
  Ownership lock;
  if (!how.is_needed(lock)) return false;
  const size_t nbytes = storage.nbytes();
  if (how.patience == Exchange::Patience::None && own_uses(lock, storage).fences) return false;
  wait_for_exchanges(lock, storage);
  if (!how.is_needed(lock) || storage.nbytes() != nbytes) return false;
  claim.list.push_back({&storage, Intent::Write});
  claim.start(lock), claim.make_exclusive(lock, claim.list[0]);
  while (how.patience != Exchange::Patience::LeavesOldBytes &&
         find_use(lock, storage, is_running_elsewhere))
    pause_parked(lock);
  if (own_uses(lock, storage).has(kCollective)) {
    lock.unlock(), join_collectives_on(storage), lock.lock();
  }
  if (!how.is_needed(lock)) return false;

  const auto is_another = [&](const Use& use) { return &use != how.use && use.group != &claim; };
  const bool keeps_values =
      !how.use || how.use->intent != Intent::Overwrite || find_use(lock, storage, is_another);
  const void* source = storage.data();
  const c10::Device device = storage.device();
  const Holder* before = holder_of(lock, storage);
  const bool stays_pinned = before && before->says_it_is_pinned;
  // Or the peak would have the tensor twice, with its old bytes and with its new ones.
  set_counted(lock, holder_of(lock, storage), false);
  is_uncounted = true;
  lock.unlock();
  if (!keeps_values) old = {c10::Storage::use_byte_size_t(), nbytes, c10::DataPtr(nullptr, device)};
  bytes = how.make       ? how.make(keeps_values)
          : stays_pinned ? pinned_allocator()->allocate(nbytes)
                         : allocate_on(device, nbytes);
  if (how.make && !bytes) return false;
  if (!how.make && keeps_values) {
    pending::wait();  // For writes to the old bytes, and for kernels on a freed block.
    std::memcpy(bytes.get(), source, nbytes);
  }

  lock.lock();
  if (storage.data() != source) return false;
  Holder* holder = holder_of(lock, storage);
  swap_bytes(storage, bytes);
  if (holder) drop_replica(lock, *holder), holder->storage.reset();
  if (keeps_values) {
    // The caller's own use has not taken the address yet.
    if (find_use(lock, storage, is_another))
      leave_to_scopes(lock, storage, bytes, claim, left_behind);
  } else {
    if (holder) holder->storage = old.getWeakStorageImpl();
    old.set_data_ptr_noswap(std::move(bytes));
    how.use->group->overwritten.push_back({&storage, std::move(old)});
    how.use->group->make_exclusive(lock, *how.use);
  }
  is_uncounted = false;
  if (how.when_done) how.when_done(lock);
  return true;
}

void give_old_bytes_back(Uses& uses, const c10::StorageImpl* only) {
  const Ownership lock;
  for (Uses::OldBytes& old : std::views::reverse(uses.overwritten)) {
    if (!old.of || (only && old.of != only)) continue;
    if (Holder* holder = swap_back(lock, old)) set_counted(lock, holder, true);
  }
}

// It counts nothing, since the fork holds the pool's lock too.
void abandon_exchanges_in_child(std::span<Uses* const> of_other_threads) {
  const Ownership lock(Ownership::HeldByFork{});
  parked_threads.clear();
  for (Uses* uses : of_other_threads) {
    for (Uses::OldBytes& old : std::views::reverse(uses->overwritten)) {
      if (old.of) swap_back(lock, old);
    }
  }
}

bool wait_if_kept_out(Ownership& lock, const c10::StorageImpl& storage) {
  const Use* other =
      any_is_exclusive(lock) ? find_use(lock, storage, is_anothers_exclusive) : nullptr;
  // A thread that is already using the storage is what the exchange waits for.
  if (!other || find_use(lock, storage, is_callers)) return false;
  // An overwriter may go on to exchange a storage that an outer scope of ours is using.
  other->intent == Intent::Overwrite ? pause_parked(lock) : pause_unlocked(lock);
  return true;
}

void wait_for_exchanges(Ownership& lock, const c10::StorageImpl& storage) {
  while (find_use(lock, storage, is_anothers_exclusive)) pause_parked(lock);
}

bool must_separate(const Ownership& lock, Holder* holder) {
  if (!holder || holder->shares) return false;
  const Buffer& buffer = *holder->buffer;
  return (buffer.origin == Origin::File && !buffer.file->has_left()) || !is_alone(lock, *holder);
}

bool gets_the_copy(const Ownership& lock, const Holder& writer) {
  if (!writer.on_host()) return true;
  const auto has_given_address = [&](const Holder& holder) {
    return holder.storage && is_address_known(lock, *internals::target_of(*holder.storage));
  };
  bool is_earlier = true;
  for (const Holder& other : writer.buffer->holders) {
    is_earlier &= &other != &writer;
    if (&other == &writer || !other.on_host() || other.only_reads ||
        !other.range.overlaps(writer.range))
      continue;
    const bool ours = has_given_address(writer), theirs = has_given_address(other);
    if (ours == theirs ? is_earlier : theirs) return true;
  }
  return false;
}

void separate(c10::StorageImpl& storage, Use* use) {
  refuse_if_left_in_parent(storage);
  MappedFile::refuse_if_lost(storage);
  std::optional<Clock::time_point> first_asked;
  for (Ownership lock; must_separate(lock, holder_of(lock, storage)); lock.lock()) {
    Holder& writer = *holder_of(lock, storage);
    Buffer* const buffer = writer.buffer;
    bool moves = gets_the_copy(lock, writer);
    if (const Leaver leaver = moves ? Leaver::Nobody : leaver_beside_natives(lock, writer, storage);
        leaver != Leaver::Nobody) {
      const ByteRange range = writer.range;
      const bool has_asked = first_asked.has_value();
      moves = leaver == Leaver::Writer ||
              (has_asked && Clock::now() > *first_asked + kPatienceWithReaders);
      if (!has_asked || !moves) {
        lock.unlock();
        if (has_asked) let_other_threads_run();
        ask_natives_to_leave.load()(range, /*must_leave=*/!moves);
        if (!has_asked) first_asked = Clock::now();
        continue;
      }
    }
    const auto others = moves ? std::vector<WeakStorage>() : others_that_overlap(writer);
    if (!moves && others.empty()) {
      // A GPU's alias may still overlap. It cannot be relocated, so callers must prepare their
      // writes before they lend.
      writer.alone = true;
      if (buffer->origin != Origin::File) return;
      buffer->file->leave_file(kFirstWrite);
      buffer->origin = Origin::Private;
      return;
    }
    lock.unlock();
    const audit::Span span("first write");
    const auto copy_out = [&](c10::StorageImpl& moving, Use* own) {
      const auto is_needed = [&](const Ownership& held) {
        Holder* holder = holder_of(held, moving);
        return holder && holder->buffer == buffer && !holder->shares &&
               (&moving != &storage || must_separate(held, holder));
      };
      if (exchange_bytes(moving, {.is_needed = is_needed, .use = own}) &&
          !(own && own->is_exclusive))
        audit::note_unstoppable_copy(kFirstWrite, moving.nbytes());
    };
    if (moves) copy_out(storage, use);
    for (const WeakStorage& other : others) {
      if (const auto alive = other.lock()) {
        copy_out(*alive, nullptr);
      } else {
        let_other_threads_run();  // One of them is freeing it.
      }
    }
  }
}

void separate_for(std::thread::id lender, c10::StorageImpl& storage) {
  const Scoped in_its_kernel(lending_thread, lender);
  separate(storage);
}

bool can_relocate(const Ownership& lock, c10::StorageImpl& storage) {
  if (own_uses(lock, storage).has(kBlock | kExport) || is_left_in_parent(storage.data()))
    return false;
  if (is_on_gpu(storage)) return true;
  Holder* holder = holder_of(lock, storage);
  if (!holder) return storage.resizable() && is_torchs_own(storage);
  return !holder->given_address && (!holder->shares || is_alone(lock, *holder)) &&
         holder->buffer->origin != Origin::Foreign && (!holder->on_host() || holder->only_reads);
}

bool relocate(c10::StorageImpl& storage, const void* expected, c10::Allocator& from) {
  uint64_t written_until = 0;
  MappedFile* file = nullptr;
  const auto is_needed = [&](const Ownership& lock) {
    const Holder* holder = holder_of(lock, storage);
    written_until = own_uses(lock, storage).queued.written_until;
    file = holder ? holder->buffer->file.get() : nullptr;
    return storage.data() == expected && !is_on_gpu(storage) && can_relocate(lock, storage);
  };
  const auto make = [&](bool) {
    c10::DataPtr bytes = from.allocate(storage.nbytes());
    pending::wait_for(written_until);
    if (file) {
      file->copy_out(ByteRange::at(expected, storage.nbytes()), bytes.get());
    } else {
      std::memcpy(bytes.get(), expected, storage.nbytes());
    }
    return bytes;
  };
  const c10::Storage whole = another_reference(storage);
  const auto count = [&](const Ownership& lock) {
    Buffer& buffer = *ensure_holder(lock, whole, Origin::Private).buffer;
    buffer.queued = {};  // The host has just filled it.
    recount(lock, buffer);
  };
  return exchange_bytes(storage, {is_needed, Exchange::Patience::Waits, make, count});
}

void replace_bytes(const c10::Storage& storage, c10::DataPtr bytes, size_t nbytes,
                   const void* expected) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const Ownership lock;  // `bytes` die after it.
  if (impl.data() != expected) return;
  if (Holder* holder = holder_of(lock, impl)) holder->storage.reset();
  std::swap(internals::pointer_of(impl), bytes);
  impl.set_nbytes(nbytes);
  if (Holder* holder = holder_of(lock, impl)) holder->storage = storage.getWeakStorageImpl();
}

}  // namespace unimem
