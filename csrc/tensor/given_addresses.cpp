#include "tensor/given_addresses.h"

#include "base/audit.h"
#include "ordering/queue.h"
#include "residency/residency.h"
#include "storage/origins.h"
#include "tensor/alias.h"
#include "tensor/reach.h"

namespace unimem {
namespace {

void note_given(const c10::Storage& storage) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  const Ownership lock;
  if (GpuBlock* block = block_of(impl)) {
    if (!block->given_address) block->given_address.emplace();
    return;
  }
  Holder& holder =
      ensure_holder(lock, storage, is_torchs_own(impl) ? Origin::Private : Origin::Foreign);
  recount(lock, *holder.buffer);
  if (!holder.given_address) holder.given_address.emplace();
}

}  // namespace

Engine* engine_meant_by_the_program() {
  Engine* engine = flags::stands_for == c10::kCUDA ? queue::active_engine() : nullptr;
  return engine && engine->device().is_cuda() ? engine : nullptr;
}

void* give_address(Engine& engine, const c10::Storage& storage) {
  const size_t nbytes = storage.nbytes();
  if (nbytes == 0) return nullptr;
  const audit::Span span("data_ptr");
  Location location{.alignment = engine.alignment(), .used = nbytes, .first = 0, .last = nbytes};
  Uses uses(storage, Intent::Write);
  for_engine(engine, uses, {&location, 1});
  TORCH_CHECK(location.bytes,
              "The GPU cannot reach this tensor's bytes, which the host shares, so it has no "
              "address there. Ask its clone().");
  static_cast<void>(queue::Launch(engine));
  note_given(storage);
  return static_cast<char*>(location.bytes->handle) + location.bytes->offset;
}

bool has_given_address(const c10::Storage& storage) {
  return pending::UnseenWork::any() &&
         has_given_address(Ownership(), *storage.unsafeGetStorageImpl());
}

at::Tensor alias_at_given_address(Engine& engine, const at::Tensor& tensor) {
  at::Tensor alias = alias_on(tensor, engine.device(), [&](const c10::Storage& bytes) {
    const auto drop = [](void* owner) { delete static_cast<c10::Storage*>(owner); };
    void* address = give_address(engine, bytes);
    return c10::Storage({}, bytes.nbytes(),
                        {address, new c10::Storage(bytes), drop, engine.device()});
  });
  mirror_requires_grad(tensor, alias);
  return alias;
}

at::Tensor adopt_foreign(Engine& engine, const at::Tensor& native) {
  const c10::Device device = resolve_device(-1);
  static_cast<void>(queue::Launch(engine));
  return alias_on(native, device, [&](const c10::Storage& bytes) {
    const c10::Storage wrapped = residency::wrap(engine, bytes, device, /*is_ours=*/false);
    note_given(wrapped);
    return wrapped;
  });
}

}  // namespace unimem
