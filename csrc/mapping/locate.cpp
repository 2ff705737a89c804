#include "mapping/locate.h"

#include <c10/core/Allocator.h>

#include <vector>

#include "base/audit.h"
#include "base/locks.h"
#include "base/pending.h"
#include "engines/engine.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "pool/pool.h"
#include "storage/buffer.h"
#include "storage/mapped_file.h"
#include "storage/origins.h"
#include "storage/uses.h"

namespace unimem {
namespace {

using Visit = c10::function_ref<void(ByteRange, MappingSlots&)>;

auto& all_regions = *new std::map<Engine*, Regions>();  // Guarded by Lock::Engine.

Regions& regions_of(Engine& engine) {
  const std::lock_guard lock(mutex_for(Lock::Engine));
  return all_regions.try_emplace(&engine, engine.mapper()).first->second;
}

void warn_if_past_working_set(Engine& engine, size_t mapped) {
  using c10::CachingAllocator::format_size;
  const size_t limit = engine.facts().working_set_bytes;
  if (limit == 0 || mapped <= limit) return;
  TORCH_WARN_ONCE("unimem has given the GPU ", format_size(mapped), ", which is more than its ",
                  "recommended working set of ", format_size(limit), ". The system may swap, or ",
                  "abort the GPU's work. Use a smaller model or dtype, or engine=\"cpu\".");
}

std::shared_ptr<Mapping> map_for(Engine& engine, ByteRange bytes, bool stays_pinned) {
  if (engine.mapper().rules().sees_all_memory) {
    return std::make_shared<Mapping>(bytes.begin, const_cast<char*>(bytes.begin), true);
  }
  Regions& regions = regions_of(engine);
  auto mapping = regions.acquire(bytes);
  if (!mapping->locate(bytes.begin)) {
    queue::synchronize();  // Freed bytes that are still mapped may have been in the way.
    mapping = regions.acquire(bytes);
  }
  // The program has registered these bytes itself, and may undo that at any time.
  if (mapping->is_anothers() && !stays_pinned)
    return std::make_shared<Mapping>(nullptr, nullptr, true);
  if (mapping->is_new) audit::note_registration();
  warn_if_past_working_set(engine, regions.mapped_bytes());
  return mapping;
}

// `with_owner` visits whatever owns the bytes at `address`, or returns false. The result is null
// then, and otherwise lives as long as those bytes.
const Mapping* mapping_of(Engine& engine, c10::function_ref<bool(Visit)> with_owner,
                          bool stays_pinned = false) {
  ByteRange range;
  const void* mapping = nullptr;
  const bool owned = with_owner([&](ByteRange bytes, MappingSlots& mappings) {
    range = bytes;
    mapping = mappings.find(&engine);
    // From here on the pool leaves the segment's pages alone, as a mapping needs it to.
    if (!mapping) mappings.add(nullptr, std::make_shared<bool>());
  });
  if (owned && !mapping) {
    // Registering is slow, so it happens with neither the pool nor the ownership locked.
    const std::shared_ptr<void> fresh = map_for(engine, range, stays_pinned);
    with_owner([&](ByteRange, MappingSlots& all) { mapping = all.add(&engine, fresh); });
  }
  return static_cast<const Mapping*>(mapping);
}

// Every operand and every result is looked up, so each thread remembers the segments that it met.
struct KnownSegment {
  static constexpr size_t kSlots = 256;

  ByteRange range;
  const Engine* engine = nullptr;
  const Mapping* mapping = nullptr;
  uint64_t releases = 0;

  static KnownSegment& slot_for(const void* address) {
    thread_local std::vector<KnownSegment> known(kSlots);
    return known[reinterpret_cast<uintptr_t>(address) / (4 << 20) % kSlots];
  }
};

const Mapping* mapping_of_known_segment(Engine& engine, const void* address) {
  const KnownSegment& known = KnownSegment::slot_for(address);
  const bool holds = address >= known.range.begin && address < known.range.end &&
                     known.engine == &engine && known.releases == pool::mapped_segments_released;
  return holds ? known.mapping : nullptr;
}

const Mapping* mapping_of_segment(Engine& engine, const void* address) {
  KnownSegment found{{}, &engine, nullptr, pool::mapped_segments_released};
  found.mapping = mapping_of(engine, [&](Visit visit) {
    return pool::with_segment(address, [&](ByteRange bytes, MappingSlots& mappings) {
      visit(found.range = bytes, mappings);
    });
  });
  if (found.mapping) KnownSegment::slot_for(address) = found;
  return found.mapping;
}

// A driver that pins goes on showing a file's pages when others have taken their address.
bool has_stale_mappings(const Buffer& buffer) {
  return buffer.is_mapped_in_file && buffer.file->has_left();
}

// They go behind the queue, and after the scopes that may be about to launch a kernel on them.
void retire_stale_mappings(Buffer& buffer) {
  Ownership lock;
  if (!has_stale_mappings(buffer)) return;
  buffer.is_mapped_in_file = false;
  auto* stale = new MappingSlots(std::exchange(buffer.mappings, {}));
  const auto drop = [](void* slots) {
    pending::keep(std::shared_ptr<MappingSlots>(static_cast<MappingSlots*>(slots)), /*nbytes=*/0);
  };
  const auto retired = std::make_shared<c10::DataPtr>(nullptr, stale, +drop, c10::kCPU);
  for (const Holder& holder : buffer.holders) {
    if (!holder.storage) continue;
    find_use(lock, *internals::target_of(*holder.storage), [&](Use& use) {
      if (use.group->fence() != kExport) use.group->left_behind.push_back(retired);
      return false;
    });
  }
  lock.unlock();
}

// Moved weights come here at every op.
const Mapping* mapping_of_known_buffer(Engine& engine, c10::StorageImpl& storage) {
  if (!may_have_holder(storage)) return nullptr;
  const Ownership lock;
  const Holder* holder = holder_of(lock, storage);
  if (!holder || has_stale_mappings(*holder->buffer)) return nullptr;
  return static_cast<const Mapping*>(holder->buffer->mappings.find(&engine));
}

Buffer& buffer_of(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const Ownership lock;
  const Origin origin = is_torchs_own(impl) ? Origin::Private : Origin::Foreign;
  Buffer& buffer = *ensure_holder(lock, storage, origin).buffer;
  recount(lock, buffer);
  return buffer;
}

// The whole Buffer is mapped, so that the next slice of it needs no mapping.
const Mapping* mapping_of_buffer(Engine& engine, c10::StorageImpl& storage) {
  Buffer& buffer = buffer_of(another_reference(storage));
  const bool pins = !engine.mapper().rules().sees_all_memory;
  retire_stale_mappings(buffer);
  const bool is_in_file = pins && buffer.file && !buffer.file->has_left();
  if (buffer.file && !buffer.file->prepare_for_driver(pins)) return nullptr;
  const Mapping* mapping = mapping_of(
      engine,
      [&](Visit visit) {
        const Ownership lock;
        buffer.mapped = true;
        buffer.is_mapped_in_file |= is_in_file;
        visit(buffer.range, buffer.mappings);
        return true;
      },
      buffer.is_pinned);
  const Ownership lock;
  buffer.leaves_vacancy |= mapping->is_our_registration() && buffer.origin == Origin::Private;
  return mapping;
}

const Mapping* mapping_of_storage(Engine& engine, c10::StorageImpl& storage) {
  const Mapping* mapping = mapping_of_known_segment(engine, storage.data());
  if (!mapping) mapping = mapping_of_known_buffer(engine, storage);
  if (!mapping) mapping = mapping_of_segment(engine, storage.data());
  return mapping ? mapping : mapping_of_buffer(engine, storage);
}

}  // namespace

std::optional<NativeBytes> locate(Engine& engine, c10::StorageImpl& storage, size_t alignment) {
  const void* data = storage.data();
  if (!data || storage.nbytes() == 0) return NativeBytes{nullptr, 0};
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0) return std::nullopt;
  const Mapping* mapping = mapping_of_storage(engine, storage);
  return mapping ? mapping->locate(data) : std::nullopt;
}

bool pin(Engine& engine, c10::StorageImpl& storage) {
  return mapping_of_storage(engine, storage);
}

std::optional<NativeBytes> locate_in_pool(Engine& engine, const void* block) {
  const Mapping* known = mapping_of_known_segment(engine, block);
  return (known ? known : mapping_of_segment(engine, block))->locate(block);
}

std::shared_ptr<Mapping> map_range(Engine& engine, ByteRange bytes) {
  return map_for(engine, bytes, /*stays_pinned=*/false);
}

size_t bytes_before_an_edge(Engine& engine, ByteRange bytes) {
  return regions_of(engine).bytes_before_an_edge(bytes);
}

bool is_registered_by_us(const void* address) {
  std::vector<const Regions*> all;
  for (const std::lock_guard lock(mutex_for(Lock::Engine));
       const auto& [engine, regions] : all_regions)
    all.push_back(&regions);
  return std::ranges::any_of(all, [&](const Regions* of) { return of->has_registered(address); });
}

size_t mapped_bytes(Engine& engine) {
  return regions_of(engine).mapped_bytes();
}

c10::Storage wrap_native(Engine& engine, const c10::Storage& native, void* address,
                         c10::Device device) {
  const auto drop = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::Storage adopted(c10::Storage::use_byte_size_t(), native.nbytes(),
                       c10::DataPtr(address, new c10::Storage(native), drop, device),
                       allocator_for(device), /*resizable=*/true);
  if (pool::heap_of(address)) return adopted;
  // Later ops are lent the same buffer.
  const auto mapping =
      std::make_shared<Mapping>(static_cast<const char*>(address), const_cast<void*>(native.data()),
                                engine.mapper().rules().handles_are_addresses);
  Buffer& buffer = buffer_of(adopted);
  const Ownership lock;
  buffer.mappings.add(&engine, mapping);
  return adopted;
}

}  // namespace unimem
