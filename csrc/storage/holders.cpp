#include "storage/holders.h"

#include <cstring>

#include "pool/allocators.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "storage/addresses.h"
#include "storage/compaction.h"
#include "storage/doors.h"
#include "storage/gpu_blocks.h"
#include "storage/host_reads.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/shared_memory.h"
#include "storage/write_hook.h"

namespace unimem {
namespace {

constexpr const char* kHeldOutside = "an array, a library or another process can write the source";

c10::Storage empty_storage(c10::Device device, size_t nbytes, bool resizable) {
  if (device == kNativeHolder) return {{}, nbytes, c10::DataPtr(nullptr, device)};
  return {c10::Storage::use_byte_size_t(), nbytes, c10::DataPtr(nullptr, device),
          allocator_for(device), resizable};
}

// Makes `storage` a holder of `range`.
Holder& hold(const Ownership& lock, const c10::Storage& storage, Buffer& buffer, ByteRange range) {
  Holder& holder = add_holder(lock, buffer, range, storage.device());
  internals::pointer_of(*storage.unsafeGetStorageImpl()) = pointer_to(holder);
  if (!holder.is_native()) holder.storage = storage.getWeakStorageImpl();
  return holder;
}

const char* reason_not_to_hold_lazily(const Ownership& lock, c10::StorageImpl& source,
                                      Holder* holder) {
  if (is_on_gpu(source)) return "the source is in the GPU's memory";
  const Unfinished uses = own_uses(lock, source);
  if (uses.has(kExport)) return kHeldOutside;
  if (uses.has_writer) return "other work is writing the source";
  if (!source.data_ptr().get_context()) return kHeldOutside;  // It is borrowed.
  if (!holder) return is_torchs_lazy_clone(lock, source) ? "the source is a lazy clone" : nullptr;
  if (holder->given_address) return "a kernel may write the source through its address";
  const Buffer& buffer = *holder->buffer;
  if (buffer.origin == Origin::Foreign || (buffer.file && !buffer.file->is_ours)) {
    return kHeldOutside;
  }
  return holder->shares && !is_alone(lock, *holder) ? "the source shares its bytes" : nullptr;
}

// A CPU tensor keeps its address, so it could never let go of the rest.
const char* reason_not_to_return(const Ownership& lock, const Holder* holder, size_t whole,
                                 ByteRange range) {
  if (2 * range.size() < (holder ? holder->buffer->range.size() : whole)) {
    return "small part of a larger buffer";
  }
  if (!is_aligned(range.begin)) return "the source is off the 16-byte boundary of a copy";
  if (holder && (holder->buffer->is_pinned || holder->buffer->heap == pool::kPinned))
    return "the source is in pinned memory";
  return can_watch_writes(lock, nullptr, nullptr, range.begin) ? nullptr
                                                               : "a CPU tensor has these bytes";
}

LazyCopy map_file_again(c10::StorageImpl& file, ByteRange range, c10::Storage result) {
  const char* refusal = nullptr;
  std::shared_ptr<MappedFile> mapping = MappedFile::map_again(file, range, refusal);
  if (!mapping) return {{}, refusal};
  drop_file_pages(range);  // Or they would count twice in the resident set.
  auto* buffer = new Buffer(mapping->bytes, Origin::File);
  buffer->file = std::move(mapping);
  const Ownership lock;
  Holder& holder = hold(lock, result, *buffer, buffer->range);
  holder.is_copy = true;
  watch_writes(lock, holder, *result.unsafeGetStorageImpl());
  recount(lock, *buffer);
  return {std::move(result)};
}

// Whether the two are holders that overlap, and whose copies are still to be made.
bool are_lazy_twins(const Holder& a, const Holder& b) {
  return &a != &b && a.buffer == b.buffer && a.device == b.device && !a.shares && !a.only_reads &&
         !b.only_reads && a.range.overlaps(b.range);
}

// torch asks this to refuse operands that overlap, just before a kernel takes their addresses.
bool are_aliases(const c10::Storage& a, const c10::Storage& b) {
  c10::StorageImpl &one = *a.unsafeGetStorageImpl(), &other = *b.unsafeGetStorageImpl();
  const void* data = internals::pointer_of(one).get();  // A tracer's storages have none.
  if (!data || data != internals::pointer_of(other).get()) return false;
  const Ownership lock;
  const Holder *first = holder_of(lock, one), *second = holder_of(lock, other);
  const auto shows_writes = [](const c10::Storage& storage, const Holder* holder) {
    const bool is_lent =
        !storage.data_ptr().get_context() && storage.allocator() && !may_lend_lazy_twins;
    return holder ? holder->shares : is_lent;
  };
  return a.nbytes() == b.nbytes() && shows_writes(a, first) && shows_writes(b, second);
}

}  // namespace

LazyCopy lazy_copy(const c10::Storage& source, size_t offset, size_t nbytes, c10::Device device) {
  c10::StorageImpl& impl = *source.unsafeGetStorageImpl();
  refuse_in_capture("A move between the host and the device");
  prepare_any_use(impl);
  if (offset + nbytes > impl.nbytes()) return {{}, "the source's storage has been shrunk"};
  c10::Storage result = empty_storage(device, nbytes, /*resizable=*/true);
  if (nbytes == 0) return {std::move(result)};
  const auto range = [&] {
    return ByteRange::at(static_cast<const char*>(impl.data()) + offset, nbytes);
  };
  Ownership lock;
  if (!impl.resizable() || is_mapped_memory(impl.data_ptr())) [[unlikely]] {
    lock.unlock();
    if (c10::StorageImpl* file = private_file_behind(impl)) {
      return map_file_again(*file, range(), std::move(result));
    }
    if (!may_have_holder(impl) && !is_torchs_own(impl)) return {{}, kHeldOutside};
    lock.lock();
  }

  Holder* const known = holder_of(lock, impl);
  const char* refusal = reason_not_to_hold_lazily(lock, impl, known);
  if (!refusal && device.is_cpu())
    refusal = reason_not_to_return(lock, known, impl.nbytes(), range());
  if (!refusal && impl.device_type() == c10::kCPU && !(known && known->only_reads) &&
      !can_watch_writes(lock, known, &impl, impl.data())) {
    refusal = "writes to the source cannot be watched";
  }
  if (!refusal || refusal == kHeldOutside) {
    if (const char* raw = look_for_raw_writes(lock, source)) refusal = raw;
  }
  if (refusal) return {{}, refusal};
  Holder& holder = ensure_holder(lock, source, Origin::Private);
  Buffer& buffer = *holder.buffer;
  holder.alone = holder.shares = false;
  if (!holder.only_reads) watch_writes(lock, holder, impl);
  Holder& copy = hold(lock, result, buffer, range());
  copy.is_copy = true;
  if (copy.on_host() && buffer.holders_on_host > 1) observe_twins(lock, buffer, true);
  if (buffer.native_holders > 0) observe_natives(lock, buffer);
  watch_writes(lock, copy, *result.unsafeGetStorageImpl());
  recount(lock, buffer);
  return {std::move(result)};
}

c10::Storage alias_storage(const c10::Storage& source, c10::Device device, Tie tie) {
  c10::Storage alias = empty_storage(device, source.nbytes(), source.resizable());
  make_holder(alias, source, tie);
  return alias;
}

void make_holder(const c10::Storage& alias, const c10::Storage& source, Tie tie) {
  c10::StorageImpl &impl = *source.unsafeGetStorageImpl(), &made = *alias.unsafeGetStorageImpl();
  prepare_any_use(impl);
  if (tie == Tie::Shares) leave_larger_buffer(impl);
  std::shared_ptr<MappedFile> file;
  Ownership lock;
  if (!impl.data()) return;
  if (c10::StorageImpl* whole = holder_of(lock, impl) ? nullptr : private_file_behind(impl)) {
    const ByteRange bytes = ByteRange::at(impl.data(), impl.nbytes());
    lock.unlock();
    file = MappedFile::guard(*whole, bytes);
    lock.lock();
  }
  Holder* known = holder_of(lock, impl);
  while (wait_if_kept_out(lock, impl)) known = holder_of(lock, impl);
  while (is_on_gpu(impl) || is_torchs_lazy_clone(lock, impl) ||
         (tie == Tie::Shares && must_separate(lock, known) && !known->only_reads)) {
    lock.unlock();
    if (is_on_gpu(impl)) {
      migrate_to_host(impl, /*use=*/nullptr);
    } else {
      known ? separate(impl) : static_cast<void>(impl.mutable_data());
    }
    lock.lock();
    while (wait_if_kept_out(lock, impl)) continue;
    known = holder_of(lock, impl);
  }
  const bool is_private = known || file || is_torchs_own(impl);
  Holder& holder = ensure_holder(lock, source, is_private ? Origin::Private : Origin::Foreign);
  Buffer& buffer = *holder.buffer;
  if (!known) buffer.file = file;
  const bool may_be_lazy =
      tie == Tie::Reads && !holder.on_host() && !reason_not_to_hold_lazily(lock, impl, &holder);
  const bool shares = !may_be_lazy && !must_separate(lock, &holder);
  holder.shares = shares;
  if (shares)
    drop_replicas(lock, holder),
        note_torchs_write(lock, impl);  // Nothing watches the new alias yet.
  holder.alone = false;
  Holder* added = nullptr;
  const bool is_native = !alias.device().is_cpu() && alias.device_type() != kUnimem;
  if (!is_native && (!made.data() || made.data() == impl.data())) {
    added = &hold(lock, alias, buffer, holder.range);
  } else {
    added = &add_holder(lock, buffer, holder.range, holder.device);
    internals::replace_context(made, added, &release_holder);
  }
  added->shares = shares;
  added->is_copy = holder.is_copy;
  added->only_reads = tie == Tie::Reads;
  if (!shares && added->on_host() && buffer.holders_on_host > 1) observe_twins(lock, buffer, true);
  if (!shares && !holder.on_host()) watch_writes(lock, holder, impl);
  if (!shares && !added->only_reads && added->storage &&
      (!added->on_host() || can_watch_writes(lock, nullptr, nullptr, made.data()))) {
    watch_writes(lock, *added, made);
  }
  recount(lock, buffer);
}

bool has_sharers(const c10::Storage& storage) {
  if (!may_have_holder(*storage.unsafeGetStorageImpl())) return false;
  const Ownership lock;
  Holder* holder = holder_of(lock, *storage.unsafeGetStorageImpl());
  return holder && holder->shares && !is_alone(lock, *holder);
}

const void* distinct_address(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  bool has_earlier_twin = false;
  if (const Ownership lock; const Holder* holder = holder_of(lock, impl)) {
    size_t compared = 0;
    for (const Holder& earlier : holder->buffer->holders) {
      if (&earlier == holder || ++compared > kMostHoldersCompared) break;
      has_earlier_twin |= are_lazy_twins(earlier, *holder);
    }
  }
  if (has_earlier_twin) separate(impl);
  return impl.data();
}

void register_storage_aliasing() {
  TORCH_CHECK(internals::rebind_storage_aliasing(&are_aliases),
              "unimem cannot show this build of torch which tensors share their bytes, so an op "
              "could miss an overlap. Install one of torch's official builds.");
}

}  // namespace unimem
