#include "engines/native_results.h"

#include <cstring>
#include <utility>

#include "engines/budget.h"
#include "engines/capture.h"
#include "engines/engine.h"
#include "engines/eviction.h"
#include "engines/link.h"
#include "engines/locate.h"
#include "engines/residency.h"
#include "pool/allocators.h"
#include "pool/pool.h"

namespace unimem {
namespace {

thread_local const NativeResults* innermost = nullptr;
thread_local bool is_allocating_natively = false;

// A copy of an object's table of virtual functions, as the Itanium C++ ABI lays it out.
struct VirtualTable {
  static constexpr size_t kSlots = 96;  // CUDA's allocator has about 50.
  using Allocate = c10::DataPtr (*)(c10::Allocator*, size_t);

  Allocate stock_allocate;
  void* header[2];  // The offset to the top of the object, and its type.
  void* slots[kSlots];

  static void**& of(c10::Allocator& object) { return *reinterpret_cast<void***>(&object); }
  static const VirtualTable& installed_in(c10::Allocator& object) {
    const char* slots = reinterpret_cast<const char*>(of(object));
    return *reinterpret_cast<const VirtualTable*>(slots - offsetof(VirtualTable, slots));
  }
};

// A pointer to a virtual member starts with its offset in the table, plus one on x86.
size_t slot_of_allocate() {
  const auto member = &c10::Allocator::allocate;
  size_t offset = 0;
  std::memcpy(&offset, &member, sizeof(offset));
  return offset / sizeof(void*);
}

c10::DataPtr allocate_for_kernel(c10::Allocator* self, size_t nbytes) {
  const NativeResults* scope = innermost;
  if (scope && scope->engine && nbytes > 0 && scope->engine->allocator() == self) {
    if (Capture* capture = Capture::current()) {
      return capture->allocate(nbytes, scope->device, scope->engine->device());
    }
    if (residency::is_on(scope->engine) && scope->most_to_evict_for != SIZE_MAX) {
      BlockRef block = nbytes > scope->most_to_evict_for
                           ? eviction::block_if_it_fits(*scope->engine, nbytes)
                           : eviction::allocate_block(*scope->engine, nbytes);
      TORCH_CHECK_WITH(OutOfMemoryError, block, "The GPU has no room for ", nbytes, " bytes.");
      return pointer_to(std::move(block), scope->device, scope->engine->device());
    }
    if (residency::is_on(scope->engine)) {
      c10::DataPtr bytes =
          residency::allocate(*scope->engine, nbytes, scope->device, scope->engine->device());
      if (bytes) return bytes;
    }
    c10::DataPtr block = device_allocator(scope->device.index())->allocate(nbytes);
    if (const auto found = locate_in_pool(*scope->engine, block.get())) {
      kernel_writes_host = true;
      return {found->handle, block.release_context(), &pool::free, scope->engine->device()};
    }
  }
  if (nbytes > 0 && !is_allocating_natively) budget::note_other_allocation();
  return VirtualTable::installed_in(*self).stock_allocate(self, nbytes);
}

}  // namespace

void lend_pool_to(c10::Allocator& allocator) {
  void** stock = VirtualTable::of(allocator);
  if (stock[slot_of_allocate()] == reinterpret_cast<void*>(&allocate_for_kernel)) return;
  auto* table = new VirtualTable();
  std::copy_n(stock - 2, 2, table->header);
  std::copy_n(stock, VirtualTable::kSlots, table->slots);
  table->stock_allocate = reinterpret_cast<VirtualTable::Allocate>(std::exchange(
      table->slots[slot_of_allocate()], reinterpret_cast<void*>(&allocate_for_kernel)));
  __atomic_store_n(&VirtualTable::of(allocator), &table->slots[0], __ATOMIC_RELEASE);
}

NativeResults::NativeResults(Engine* engine, c10::Device device, size_t most_to_evict_for)
    : engine(engine),
      device(device),
      most_to_evict_for(most_to_evict_for),
      innermost_(innermost, this) {}

Engine* NativeResults::current_engine() {
  return innermost ? innermost->engine : nullptr;
}

c10::DataPtr allocate_natively(Engine& engine, size_t nbytes) {
  const NativeResults not_ours(/*engine=*/nullptr, c10::kCPU);
  const Scoped natively(is_allocating_natively, true);
  c10::DataPtr bytes;
  engine.on_its_stream([&] { bytes = engine.allocator()->allocate(nbytes); });
  return bytes;
}

void* pool_address(const c10::DataPtr& native) {
  return native.get_deleter() == &pool::free ? native.get_context() : nullptr;
}

}  // namespace unimem
