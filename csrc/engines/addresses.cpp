#include "engines/addresses.h"

#include "base/locks.h"
#include "engines/engine.h"
#include "pool/allocators.h"
#include "pool/pool.h"
#include "storage/shared_bytes.h"

namespace unimem {
namespace {

Regions& regions_of(Engine& engine) {
  static auto& all = *new std::map<Engine*, Regions>();
  const std::lock_guard lock(mutex_for(Lock::Engine));
  return all.try_emplace(&engine, engine.mapper(), [&engine] { engine.fence(); }).first->second;
}

// Calls `visit` with the segment that holds the storage, or else with the storage's own bytes.
void with_owner(const c10::Storage& storage, c10::function_ref<void(Extent, Attachments&)> visit) {
  if (pool::with_segment(storage.data(), visit)) return;
  ensure_record(storage);
  const auto* data = static_cast<const char*>(storage.data());
  with_shared_bytes(storage, [&](SharedBytes& bytes) {
    visit({data, data + storage.nbytes()}, bytes.attachments);
  });
}

}  // namespace

std::optional<NativeBytes> locate(Engine& engine, const c10::Storage& storage) {
  if (!storage.data() || storage.nbytes() == 0) return NativeBytes{nullptr, 0};
  if (reinterpret_cast<uintptr_t>(storage.data()) % engine.alignment() != 0) return std::nullopt;
  if (engine.mapper().rules().sees_all_memory) {
    return NativeBytes{const_cast<void*>(storage.data()), 0};
  }
  Extent extent;
  std::shared_ptr<void> mapping;
  with_owner(storage, [&](Extent bytes, Attachments& attachments) {
    extent = bytes;
    mapping = attachments.find(&engine);
    // From here on the pool leaves the segment's pages alone, as a mapping needs it to.
    if (!mapping) attachments.add(nullptr, std::make_shared<bool>());
  });
  if (!mapping) {
    // Registering is slow, so it happens with neither the pool nor the ownership locked.
    const std::shared_ptr<void> fresh = regions_of(engine).acquire(extent);
    mapping = fresh;
    with_owner(storage, [&](Extent, Attachments& all) { mapping = all.add(&engine, fresh); });
  }
  return static_cast<const Mapping*>(mapping.get())->locate(storage.data());
}

c10::Storage adopt_native(Engine& engine, const c10::Storage& native, void* address,
                          c10::Device device) {
  const auto drop = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::Storage adopted(c10::Storage::use_byte_size_t(), native.nbytes(),
                       c10::DataPtr(address, new c10::Storage(native), drop, device),
                       allocator_for(device), /*resizable=*/true);
  // Later ops are lent the same buffer.
  const auto mapping =
      std::make_shared<Mapping>(static_cast<const char*>(address), const_cast<void*>(native.data()),
                                engine.mapper().rules().handles_are_addresses);
  ensure_record(adopted);
  with_shared_bytes(adopted, [&](SharedBytes& bytes) { bytes.attachments.add(&engine, mapping); });
  return adopted;
}

}  // namespace unimem
