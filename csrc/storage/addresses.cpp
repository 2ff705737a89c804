#include "storage/addresses.h"

#include <c10/util/flat_hash_map.h>

#include <string_view>

#include "base/pending.h"
#include "storage/doors.h"
#include "storage/origins.h"
#include "storage/pinned.h"
#include "storage/relocation.h"
#include "storage/write_hook.h"

namespace unimem {
namespace {

struct AddressNote {
  WeakStorage storage;
  ByteRange bytes = {};
  size_t offset = 0, sample = 0;
  bool is_sample_current = false;  // torch has not written since it was taken.
  bool has_changed_unseen = false;
  std::thread::id writer = {};  // See Note [torch clears the hook afterwards].
  c10::intrusive_ptr<Export> exported = {};
};

// Guarded by Lock::Ownership. Those of dead storages go whenever it has doubled.
auto& address_notes = *new ska::flat_hash_map<const c10::StorageImpl*, AddressNote>();
size_t notes_at_next_sweep = 64;

AddressNote* find_note(const c10::StorageImpl& storage) {
  if (address_notes.empty()) return nullptr;
  const auto found = address_notes.find(&storage);
  return found == address_notes.end() ? nullptr : &found->second;
}

AddressNote& note_for(const Ownership& lock, const c10::Storage& storage) {
  if (AddressNote* known = find_note(*storage.unsafeGetStorageImpl())) return *known;
  if (address_notes.size() >= notes_at_next_sweep) {
    for (auto next = address_notes.begin(); next != address_notes.end();) {
      if (!next->second.storage.expired()) {
        ++next;
        continue;
      }
      if (next->second.exported) lock.drop_later(std::move(next->second.exported));
      next = address_notes.erase(next);
    }
    notes_at_next_sweep = 2 * address_notes.size() + 64;
  }
  return address_notes
      .emplace(storage.unsafeGetStorageImpl(), AddressNote{storage.getWeakStorageImpl()})
      .first->second;
}

// Of the bytes at the start, at the offset and at the end, and of a few in between.
size_t sample_of(ByteRange bytes, size_t offset) {
  constexpr size_t kRun = 64, kPlacesBetween = 4;
  const std::string_view all(bytes.begin, bytes.size());
  const std::hash<std::string_view> hash;
  if (all.size() <= 4 * kRun) return hash(all);
  size_t sample = hash(all.substr(0, kRun)) + 3 * hash(all.substr(all.size() - kRun));
  if (offset > 0) sample += 5 * hash(all.substr(std::min(offset, all.size()), kRun));
  for (size_t place = 1; place <= kPlacesBetween; ++place)
    sample = 7 * sample + hash(all.substr(all.size() / (kPlacesBetween + 1) * place, 16));
  return sample;
}

// False if there was none to compare.
bool compare_sample(AddressNote& note, const c10::StorageImpl& storage) {
  if (!note.is_sample_current || storage.device_type() != c10::kCPU ||
      storage.data() != note.bytes.begin || storage.nbytes() != note.bytes.size()) {
    return false;
  }
  note.has_changed_unseen |= sample_of(note.bytes, note.offset) != note.sample;
  return true;
}

// Afterwards the sample is of `offset`, and current unless writes cannot be told from raw ones.
void update_sample(const Ownership& lock, AddressNote& note, c10::StorageImpl& storage,
                   size_t offset) {
  if (compare_sample(note, storage) && offset == note.offset) return;
  note.has_changed_unseen |= is_from_pinned_allocator(storage);
  note.bytes = ByteRange::at(storage.data(), storage.nbytes()), note.offset = offset;
  note.is_sample_current = !own_uses(lock, storage).has_writer &&
                           watch_next_write(lock, holder_of(lock, storage), storage);
  if (note.is_sample_current) note.sample = sample_of(note.bytes, offset);
}

bool can_be_sampled(const Ownership& lock, const Holder* holder, c10::StorageImpl& storage) {
  return holder
             ? holder->buffer->origin == Origin::Private && !holder->only_reads && !holder->shares
             : is_torchs_own(storage) && !is_torchs_lazy_clone(lock, storage);
}

// So that the program can register the bytes with the driver itself.
void unmap_if_only_the_host_holds(Ownership& lock, Buffer& buffer) {
  if (!buffer.leaves_vacancy || buffer.holder_count > buffer.holders_on_host) return;
  buffer.leaves_vacancy = false;
  const uint64_t position = buffer.queued.until;
  const auto mappings = std::make_shared<MappingSlots>(std::exchange(buffer.mappings, {}));
  lock.unlock();
  pending::wait_for(position);
}

}  // namespace

bool note_address(const c10::Storage& storage, size_t offset) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (impl.device_type() != c10::kCPU || !internals::context_of(impl)) return false;
  Ownership lock;
  Holder* holder = holder_of(lock, impl);
  // A write through the address must not meet a kernel or a replica.
  if (holder && holder->shares) return lock.unlock(), prepare_write(impl), true;
  if (!can_be_sampled(lock, holder, impl)) {
    if (holder) note_for(lock, storage);  // So that it stays where it is.
    return holder;
  }
  AddressNote& note = note_for(lock, storage);
  if (!note.is_sample_current || offset != note.offset) update_sample(lock, note, impl, offset);
  if (holder) unmap_if_only_the_host_holds(lock, *holder->buffer);
  return true;
}

void note_address_to_read(const c10::Storage& storage) {
  const Ownership lock;
  if (storage.device_type() == c10::kCPU && holder_of(lock, *storage.unsafeGetStorageImpl()))
    note_for(lock, storage);
}

void note_end_of_export(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const Ownership lock;
  // Without the hook, the next write by torch would make every later move copy.
  if (!internals::kHasMaterializers || impl.device_type() != c10::kCPU ||
      !internals::context_of(impl) || !can_be_sampled(lock, holder_of(lock, impl), impl)) {
    return;
  }
  AddressNote& note = note_for(lock, storage);
  update_sample(lock, note, impl, note.offset);
}

bool is_address_known(const Ownership&, const c10::StorageImpl& storage) {
  return find_note(storage);
}

void note_torchs_write(const Ownership&, const c10::StorageImpl& storage) {
  AddressNote* note = find_note(storage);
  if (!note || !note->is_sample_current) return;
  compare_sample(*note, storage);  // The write has not happened yet.
  note->is_sample_current = false;
  note->writer = std::this_thread::get_id();
}

void end_native_mappings(ByteRange bytes) {
  if (const auto ask = ask_natives_to_leave.load()) ask(bytes, /*must_leave=*/true);
  Ownership lock;
  for (Buffer& buffer : all_buffers_unsafe()) {
    if (buffer.range.overlaps(bytes) && buffer.leaves_vacancy)
      return unmap_if_only_the_host_holds(lock, buffer);
  }
}

const char* look_for_raw_writes(Ownership& lock, const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  AddressNote* note = impl.device_type() == c10::kCPU ? find_note(impl) : nullptr;
  if (!note || !note->bytes.begin) return nullptr;
  update_sample(lock, *note, impl, note->offset);
  if (!note->has_changed_unseen) {
    const bool is_ours =
        note->writer == std::thread::id() || note->writer == std::this_thread::get_id();
    return is_ours || holder_of(lock, impl) ? nullptr : "writes to the source cannot be watched";
  }
  // A move that was made earlier gets its copy, and kernels count the storage as exported.
  if (!note->exported) lock.unlock(), export_while_it_lives(storage), lock.lock();
  return "the program fills the source through its address";
}

void export_while_it_lives(const c10::Storage& storage) {
  auto exported = c10::make_intrusive<Export>(storage);  // An earlier one dies after the lock.
  const Ownership lock;
  std::swap(note_for(lock, storage).exported, exported);
}

void end_export(const WeakStorage& storage) {
  const Ownership lock;
  if (AddressNote* note = find_note(*internals::target_of(storage)); note && note->exported)
    lock.drop_later(std::move(note->exported));
}

}  // namespace unimem
