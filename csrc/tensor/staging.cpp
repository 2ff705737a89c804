#include "tensor/staging.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstring>

#include "base/audit.h"
#include "engines/engine.h"
#include "mapping/locate.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "residency/link.h"
#include "residency/residency.h"
#include "tensor/diversion.h"

namespace unimem {
namespace {

c10::Storage borrowed_by_host(const void* data, size_t nbytes) {
  return borrowed(data, nbytes, c10::kCPU);
}

// Copies between host and native storage, and waits for the copy.
void copy_through_host(const c10::Storage& to, const c10::Storage& from, size_t nbytes) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  queue::synchronize();
  as_bytes(to, 0, nbytes).copy_(as_bytes(from, 0, nbytes));
}

c10::Storage copy_back(Engine& engine, const c10::Storage& native, c10::Device device) {
  const size_t nbytes = native.nbytes();
  const c10::Storage home(c10::Storage::use_byte_size_t(), nbytes, allocator_for(device), true);
  audit::note_unstoppable_copy("result born in the engine's own memory", nbytes);
  const auto mapped = locate(engine, *home.unsafeGetStorageImpl());
  if (!mapped)
    return copy_through_host(borrowed_by_host(home.data(), nbytes), native, nbytes), home;
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  const c10::Storage target(c10::Storage::use_byte_size_t(), mapped->offset + nbytes,
                            c10::DataPtr(mapped->handle, engine.device()));
  torch::jit::Stack stack{as_bytes(target, mapped->offset, nbytes), as_bytes(native, 0, nbytes),
                          false};
  const queue::Launch launch(engine);
  engine.launch(copy, c10::DispatchKeySet(engine.key()), &stack);
  return home;
}

}  // namespace

Stage::Stage(Engine& engine, c10::StorageImpl& owner, size_t first, size_t last, bool written)
    : engine_(engine), owner_(owner), first_(first) {
  const size_t nbytes = last - first;
  const char* bytes = static_cast<const char*>(owner.data()) + first;
  const audit::Span span("stage");
  audit::note_copy("staged for the engine, which cannot map these bytes", nbytes);
  alias_ = c10::Storage(c10::Storage::use_byte_size_t(), nbytes, engine.allocator(), true);
  alias_.unsafeGetStorageImpl()->set_allocator(refusing_allocator());
  copy_through_host(alias_, borrowed_by_host(bytes, nbytes), nbytes);
  if (!written) return;
  before_ = {c10::Storage::use_byte_size_t(), nbytes, allocate_on(c10::kCPU, nbytes)};
  std::memcpy(before_.mutable_data(), bytes, nbytes);
}

// Only the bytes that changed: the others may be read-only, or another operand's to write.
void Stage::write_back() {
  if (!before_ || queue::is_lost(engine_)) return;
  const size_t nbytes =
      std::min(before_.nbytes(), owner_.nbytes() - std::min(first_, owner_.nbytes()));
  const c10::Storage after(c10::Storage::use_byte_size_t(), nbytes, host_allocator());
  const audit::Span span("write back");
  // The kernel has run, and refusing now would lose its work.
  audit::note_unstoppable_copy("staged values written back", nbytes);
  copy_through_host(after, alias_, nbytes);
  const auto *was = static_cast<const char*>(before_.data()),
             *now = static_cast<const char*>(after.data());
  auto* bytes = static_cast<char*>(const_cast<void*>(owner_.data())) + first_;
  for (size_t i = 0; i < nbytes; ++i) {
    if (now[i] != was[i]) bytes[i] = now[i];
  }
}

c10::Allocator* refusing_allocator() {
  struct Refusing final : c10::Allocator {
    c10::DataPtr allocate(size_t) override { throw CannotGrow(); }
    void copy_data(void*, const void*, size_t) const override { throw CannotGrow(); }
  };
  static auto* const allocator = new Refusing();
  return allocator;
}

c10::DataPtr take_back_bytes(Engine& engine, c10::DataPtr native, size_t nbytes,
                             c10::Device device) {
  if (!native.get() || nbytes == 0) return {nullptr, device};
  if (native.get_deleter() == &release_block) {
    native.unsafe_set_device(device);
    return native;
  }
  if (void* block = pool_address(native)) {
    native.release_context();
    return {block, block, &pool::free, device};
  }
  const c10::Storage holder(c10::Storage::use_byte_size_t(), nbytes, std::move(native));
  return std::move(take_back_bytes(engine, holder, device).mutable_data_ptr());
}

c10::Storage take_back_bytes(Engine& engine, const c10::Storage& native, c10::Device device,
                             bool stays_on_gpu) {
  if (!native.data() || native.nbytes() == 0) {
    return {c10::Storage::use_byte_size_t(), 0, allocator_for(device), /*resizable=*/true};
  }
  void* address = pool_address(native.data_ptr());
  if (!address && (stays_on_gpu || is_on_gpu(native) || residency::is_on(&engine))) {
    return residency::wrap(engine, native, device);
  }
  if (!address) address = engine.host_address(native);
  return address ? wrap_native(engine, native, address, device) : copy_back(engine, native, device);
}

}  // namespace unimem
