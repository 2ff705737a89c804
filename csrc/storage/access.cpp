#include "storage/access.h"

#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>

#include <cstring>
#include <span>

#include "base/audit.h"
#include "base/left_in_parent.h"
#include "base/pending.h"
#include "base/scoped.h"
#include "pool/allocators.h"
#include "storage/gpu_blocks.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"

namespace unimem {
namespace {

constexpr std::string_view kFirstWrite = "first write to copy-on-write bytes";
constexpr std::string_view kOutlived = "slice that outlived the rest of its buffer";

// Guarded by Lock::Ownership.
auto& accesses = *new c10::IntrusiveList<Access>();
size_t relocations = 0;
auto& wasteful = *new ska::flat_hash_set<Buffer*>();
std::atomic<bool> any_wasteful{false};

bool has_use(const Access& access, const c10::StorageImpl* storage) {
  return std::ranges::count(access.uses, storage, &Access::Use::storage) > 0;
}

// See Note [The device side gets the copy].
bool gets_the_copy(const Holder& writer) {
  if (!writer.on_host() || writer.buffer->origin == Origin::Forked) return true;
  for (const Holder& earlier : writer.buffer->holders) {
    if (&earlier == &writer) break;
    if (earlier.on_host() && !earlier.only_reads && earlier.range.overlaps(writer.range))
      return true;
  }
  return false;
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

bool must_separate(const Ownership& lock, Holder* holder) {
  if (!holder || holder->shares) return false;
  const Origin origin = holder->buffer->origin;
  const bool is_in_file = origin == Origin::File && !holder->buffer->file->has_left();
  return is_in_file || origin == Origin::Forked || !is_alone(lock, *holder);
}

// Gives one storage new bytes. It is an exclusive Access, so that later ones wait for it.
struct Relocation {
  static bool is_used(const c10::StorageImpl* storage, c10::function_ref<bool(const Access&)> by) {
    for (const Access& access : accesses) {
      if (by(access) && has_use(access, storage)) return true;
    }
    return false;
  }
  static bool is_ours(const Access& access) { return access.thread_ == std::this_thread::get_id(); }
  static bool is_exclusive(const Access& access) { return access.exclusive_; }

  // A thread that is already inside an access to the storage is what the relocation waits for.
  static bool blocks(const c10::StorageImpl* storage) {
    return is_used(storage, is_exclusive) && !is_used(storage, is_ours);
  }

  static bool run(c10::StorageImpl& storage, const Exchange& how) {
    pending::join(storage);
    const auto& is_needed = how.is_needed;
    Access* const overwriter = how.overwriter;
    c10::DataPtr bytes;  // These die after the lock.
    std::shared_ptr<c10::DataPtr> left_behind;
    c10::Storage old;
    Access claim;
    bool is_uncounted = false;
    const auto count_again = c10::make_scope_exit([&] {
      if (!is_uncounted) return;
      const Ownership held;
      set_counted(held, holder_of(held, storage), true);
    });
    Ownership lock;
    if (!is_needed(lock)) return false;
    const c10::Device device = storage.device();
    const size_t nbytes = storage.nbytes();
    // The kernel that writes an alias may have threads of its own.
    const auto is_callers = [](const Access& access) {
      return is_ours(access) || &access == writing_through_alias;
    };
    const auto wait = [&] {
      const auto park = [&](bool parked) {
        for (Access& access : accesses) {
          if (is_callers(access)) access.parked_ = parked;
        }
      };
      park(true), lock.unlock(), let_other_threads_run(), lock.lock(), park(false);
    };
    const auto is_anyones = [](const Access&) { return true; };

    if (how.patience == Exchange::Patience::None && is_used(&storage, is_anyones)) return false;
    while (is_used(&storage, is_exclusive)) wait();
    if (!is_needed(lock) || storage.nbytes() != nbytes) return false;
    claim.uses.push_back({&storage, Intent::Write});
    claim.exclusive_ = true;
    ++relocations;
    enter(claim);
    const auto is_running = [&](const Access& access) {
      return !is_callers(access) && !access.parked_ && !access.exclusive_;
    };
    while (is_used(&storage, is_running)) wait();
    if (!is_needed(lock)) return false;
    const void* source = storage.data();
    // Or the peak would have the tensor twice, with its old bytes and with its new ones.
    set_counted(lock, holder_of(lock, storage), false);
    is_uncounted = true;
    lock.unlock();

    if (overwriter) old = {c10::Storage::use_byte_size_t(), nbytes, c10::DataPtr(nullptr, device)};
    bytes = how.make ? how.make() : allocate_on(device, nbytes);
    if (how.make && !bytes) return false;
    if (!how.make && !overwriter) {
      pending::wait();  // For writes to the old bytes, and for kernels on a freed block.
      std::memcpy(bytes.get(), source, nbytes);
    }

    lock.lock();
    if (storage.data() != source) return false;
    Holder* holder = holder_of(lock, storage);
    void* const context = internals::context_of(storage).get();
    const c10::DeleterFnPtr deleter = internals::deleter_of(storage);
    internals::replace_address(storage, bytes.get());
    internals::replace_context(storage, bytes.release_context(), bytes.get_deleter());
    bytes = {const_cast<void*>(source), context, deleter, device};
    if (holder) drop_replica(lock, *holder);
    if (overwriter) {
      if (holder) holder->storage = old.getWeakStorageImpl();
      old.set_data_ptr_noswap(std::move(bytes));
      overwriter->old_bytes_.push_back({&storage, std::move(old)});
    } else if (holder) {
      holder->storage.reset();
    }
    for (Access& access : accesses) {
      for (const Access::Use& use : access.uses) {
        if (use.storage != &storage || access.exclusive_) continue;
        if (use.alias && use.alias->data() == source) {
          internals::replace_address(*use.alias, const_cast<void*>(storage.data()));
        }
        if (bytes) left_behind = std::make_shared<c10::DataPtr>(std::exchange(bytes, {}));
        access.left_behind_.push_back(left_behind);  // It may be reading them.
      }
    }
    is_uncounted = false;
    if (how.when_done) how.when_done(lock);
    return true;
  }

  static void enter(Access& access) {
    access.active_ = true;
    access.thread_ = std::this_thread::get_id();
    accesses.insert(accesses.end(), access);
  }

  // Only the forking thread goes on in a child.
  static void after_fork(bool in_child) {
    mark_batches_as_forked();
    for (auto next = accesses.begin(); in_child && next != accesses.end();) {
      Access& access = *next;
      ++next;
      if (is_ours(access)) continue;
      relocations -= access.exclusive_;
      access.active_ = false;
      access.unlink();
    }
  }

  static inline thread_local const Access* writing_through_alias = nullptr;
};

bool exchange_bytes(c10::StorageImpl& storage, const Exchange& how) {
  return Relocation::run(storage, how);
}

void separate(c10::StorageImpl& storage, Access* overwriter) {
  refuse_if_left_in_parent(storage);
  for (Ownership lock; must_separate(lock, holder_of(lock, storage)); lock.lock()) {
    Holder& writer = *holder_of(lock, storage);
    Buffer* const buffer = writer.buffer;
    const bool moves = gets_the_copy(writer);
    const auto others = moves ? std::vector<WeakStorage>() : others_that_overlap(writer);
    if (!moves && others.empty()) {
      writer.alone = true;  // But for a GPU's alias, which nothing can move.
      if (buffer->origin != Origin::File) return;
      buffer->file->leave_file(kFirstWrite);
      buffer->origin = Origin::Private;
      return;
    }
    lock.unlock();
    const audit::Span span("first write");
    const auto copy_out = [&](c10::StorageImpl& moving, Access* skipping) {
      const auto is_needed = [&](const Ownership& held) {
        Holder* holder = holder_of(held, moving);
        return holder && holder->buffer == buffer && !holder->shares &&
               (&moving != &storage || must_separate(held, holder));
      };
      const bool done = exchange_bytes(moving, {.is_needed = is_needed, .overwriter = skipping});
      if (done && !skipping) audit::note_unstoppable_copy(kFirstWrite, moving.nbytes());
    };
    if (moves) copy_out(storage, overwriter);
    for (const WeakStorage& other : others) {
      if (const auto alive = other.lock()) {
        copy_out(*alive, nullptr);
      } else {
        let_other_threads_run();  // One of them is freeing it.
      }
    }
  }
}

void Access::begin() {
  for (const Use& use : uses) prepare_any_use(*use.storage);
  if (any_wasteful.load(std::memory_order_relaxed)) compact_buffers();
  for (Ownership lock;; lock.lock()) {
    const Use* unready = nullptr;
    for (const Use& use : uses) {
      Holder* written = use.intent == Intent::Read ? nullptr : holder_of(lock, *use.storage);
      if (!written) continue;
      drop_replicas(lock, *written);
      if (must_separate(lock, written)) {
        unready = &use;
        break;
      }
    }
    const auto is_blocked = [](const Use& use) { return Relocation::blocks(use.storage); };
    if (!unready && (relocations == 0 || std::ranges::none_of(uses, is_blocked))) [[likely]] {
      return Relocation::enter(*this);
    }
    lock.unlock();
    if (!unready) {
      let_other_threads_run();
      continue;
    }
    for (const Use& use : std::span(unready, std::as_const(uses).end())) {
      if (use.intent == Intent::Read) continue;
      separate(*use.storage, use.intent == Intent::Overwrite ? this : nullptr);
    }
  }
}

void Access::end() {
  if (!active_) return;
  const Ownership lock;
  active_ = false;
  relocations -= exclusive_;
  unlink();
}

void Access::restore_unwritten(c10::StorageImpl& storage, size_t written) {
  for (const auto& [of, old] : old_bytes_) {
    const size_t nbytes = std::min(old.nbytes(), storage.nbytes());
    if (of != &storage || written >= nbytes) continue;
    Access reading(old, Intent::Read);
    reading.uses.push_back({&storage, Intent::Write});
    for_host(reading);
    std::memcpy(static_cast<char*>(const_cast<void*>(storage.data())) + written,
                static_cast<const char*>(old.data()) + written, nbytes - written);
    audit::note_copy_later(kFirstWrite, nbytes - written);
  }
}

void for_host(Access& access) {
  if (running_capture && !access.uses.empty()) refuse_in_capture("An op on the CPU");
  const auto is_away = [](const Access::Use& use) { return is_on_gpu(*use.storage); };
  for (access.begin(); std::ranges::any_of(access.uses, is_away); access.begin()) [[unlikely]] {
    access.end();
    for (const Access::Use& use : access.uses) migrate_to_host(*use.storage);
  }
  pending::wait();
}

void prepare_write(c10::StorageImpl& storage) {
  Ownership lock;
  const Access* lender = nullptr;
  c10::StorageImpl* written = &storage;
  for (const Access& access : accesses) {
    for (const Access::Use& use : access.uses) {
      if (use.alias == &storage) lender = &access, written = use.storage;
    }
  }
  const Scoped through(Relocation::writing_through_alias, lender);
  lock.unlock();
  separate(*written);
  lock.lock();
  Holder* holder = holder_of(lock, *written);
  if (holder) drop_replicas(lock, *holder);
  const uint64_t last_use = holder ? holder->buffer->last_use : 0;
  lock.unlock();
  if (pending::finished >= last_use) return;
  const audit::Span span("write on the host");
  pending::wait_for(last_use);
}

bool is_being_written(const Ownership&, const c10::StorageImpl& storage) {
  for (const Access& access : accesses) {
    for (const Access::Use& use : access.uses) {
      if (use.storage == &storage && use.intent != Intent::Read) return true;
    }
  }
  return false;
}

bool can_relocate(const Ownership& lock, c10::StorageImpl& storage) {
  Holder* holder = holder_of(lock, storage);
  if (is_exported(lock, storage) || is_left_in_parent(storage.data())) return false;
  if (is_on_gpu(storage)) return true;
  if (!holder) return storage.resizable() && is_torchs_own(storage);
  return (!holder->shares || is_alone(lock, *holder)) &&
         holder->buffer->origin != Origin::Foreign && (!holder->on_host() || holder->only_reads);
}

bool relocate(c10::StorageImpl& storage, const void* expected, c10::Allocator& from) {
  uint64_t last_use = 0;
  MappedFile* file = nullptr;
  const auto is_needed = [&](const Ownership& lock) {
    const Holder* holder = holder_of(lock, storage);
    const Buffer* buffer = holder ? holder->buffer : nullptr;
    last_use = !buffer                          ? pending::queued.load()
               : buffer->mapped || buffer->heap ? buffer->last_use
                                                : 0;
    file = buffer ? buffer->file.get() : nullptr;
    return storage.data() == expected && !is_on_gpu(storage) && can_relocate(lock, storage);
  };
  const auto make = [&] {
    c10::DataPtr bytes = from.allocate(storage.nbytes());
    pending::wait_for(last_use);
    if (file) {
      file->copy_out(ByteRange::at(expected, storage.nbytes()), bytes.get());
    } else {
      std::memcpy(bytes.get(), expected, storage.nbytes());
    }
    return bytes;
  };
  const c10::Storage whole(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
  const auto count = [&](const Ownership& lock) {
    recount(lock, *ensure_holder(lock, whole, Origin::Private).buffer);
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

void resize_storage(const c10::Storage& storage, size_t nbytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  c10::DataPtr bytes = allocate_on(storage.device(), nbytes);
  Access access(storage, Intent::Read);
  for_host(access);
  if (const size_t kept = std::min(nbytes, storage.nbytes()); kept > 0 && storage.data()) {
    std::memcpy(bytes.get(), storage.data(), kept);
  }
  replace_bytes(storage, std::move(bytes), nbytes, storage.data());
}

void compact_later(const Ownership&, Buffer& buffer) {
  wasteful.insert(&buffer);
  any_wasteful = true;
}

void forget_compaction(const Ownership&, Buffer& buffer) {
  if (any_wasteful.load(std::memory_order_relaxed)) wasteful.erase(&buffer);
}

void leave_larger_buffer(c10::StorageImpl& storage) {
  const auto is_needed = [&](const Ownership& lock) {
    const Holder* holder = holder_of(lock, storage);
    return holder && !holder->on_host() && !holder->buffer->file &&
           2 * holder->range.size() < holder->buffer->size && can_relocate(lock, storage);
  };
  if (exchange_bytes(storage, {is_needed, Exchange::Patience::None})) {
    audit::note_copy_later("slice is shared, and would keep its whole buffer", storage.nbytes());
  }
}

void compact_buffers() {
  thread_local bool compacting = false;  // Each slice that leaves makes its Buffer more wasteful.
  if (compacting || !any_wasteful.load(std::memory_order_relaxed)) return;
  const Scoped once(compacting, true);
  std::vector<std::pair<WeakStorage, const Buffer*>> slices;
  for (const Ownership lock; Buffer* buffer : wasteful) {
    for (const Holder& holder : buffer->holders) {
      if (holder.storage && !holder.on_host()) slices.emplace_back(*holder.storage, buffer);
    }
  }
  bool done = true;
  for (const auto& [slice, buffer] : slices) {
    const auto storage = slice.lock();
    size_t nbytes = 0;
    const auto is_needed = [&, buffer = buffer](const Ownership& lock) {
      const Holder* holder = holder_of(lock, *storage);
      nbytes = storage->nbytes();
      return holder && holder->buffer == buffer && can_relocate(lock, *storage);
    };
    try {
      if (storage && exchange_bytes(*storage, {is_needed, Exchange::Patience::None})) {
        audit::note_copy_later(kOutlived, nbytes);
      } else if (storage) {
        done &= !is_needed(Ownership());
      }
    } catch (const c10::OutOfMemoryError&) {
      break;  // They stay where they are.
    }
  }
  const Ownership lock;
  for (const auto& [slice, buffer] : slices) {
    if (done) wasteful.erase(const_cast<Buffer*>(buffer));
  }
  if (slices.empty()) wasteful.clear();
  any_wasteful = !wasteful.empty();
}

void register_accesses() {
  while_forking(Lock::Ownership, nullptr, &Relocation::after_fork);
}

}  // namespace unimem
