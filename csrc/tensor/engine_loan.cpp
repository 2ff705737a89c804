#include "tensor/engine_loan.h"

#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>

#include "base/audit.h"
#include "engines/addresses.h"
#include "engines/queue.h"
#include "pool/allocators.h"
#include "storage/lazy_copy.h"
#include "storage/reallocation.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

constexpr size_t kSlots = 64;  // The last one stands for all later storages.

// Tells which alias wanted to grow by which of these it was given.
struct Refusing final : c10::Allocator {
  c10::DataPtr allocate(size_t nbytes) override { throw NeedsRoom(slot, nbytes); }
  void copy_data(void*, const void*, size_t nbytes) const override {
    throw NeedsRoom(slot, nbytes);
  }

  size_t slot = 0;
};

c10::Allocator* refusing_allocator(size_t slot) {
  static Refusing* const all = [] {
    auto* allocators = new Refusing[kSlots];
    for (size_t i = 0; i < kSlots; ++i) allocators[i].slot = i;
    return allocators;
  }();
  return &all[std::min(slot, kSlots - 1)];
}

template <typename Keeper>
c10::DataPtr kept_by(Keeper keeper, const void* data, c10::Device device) {
  return {const_cast<void*>(data), new Keeper(std::move(keeper)),
          [](void* kept) { delete static_cast<Keeper*>(kept); }, device};
}

// The `nbytes` of a storage that start at `offset`, as a tensor on the storage's device.
at::Tensor bytes_of(const c10::Storage& storage, size_t offset, size_t nbytes) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(at::kByte, at::kStrided, storage.device()));
  auto bytes = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys,
                                                        caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(nbytes)});
  bytes.unsafeGetTensorImpl()->set_storage_offset(static_cast<int64_t>(offset));
  return bytes;
}

// Copies between unimem and native storage with the host's help, and waits for the copy.
void copy_through_host(Engine& engine, const c10::Storage& to, const c10::Storage& from,
                       size_t nbytes) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto visible = [&](const c10::Storage& storage) {
    if (storage.device_type() != kUnimem) return bytes_of(storage, 0, nbytes);
    return bytes_of(share_storage(storage, c10::kCPU), 0, nbytes);
  };
  engine.fence();
  visible(to).copy_(visible(from));
}

void shift_offset(const at::Tensor& tensor, int64_t nbytes) {
  if (nbytes == 0) return;
  const auto item = static_cast<int64_t>(tensor.itemsize());
  const int64_t offset = tensor.storage_offset() + nbytes / item;
  TORCH_CHECK(nbytes % item == 0 && offset >= 0,
              "The tensor's bytes are not aligned to its dtype.");
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
}

}  // namespace

NeedsRoom::NeedsRoom(size_t slot, size_t nbytes)
    : c10::Error("A lent alias cannot grow. Resize the unimem tensor before lending it."),
      slot(slot),
      nbytes(nbytes) {}

at::Tensor EngineLoan::lend(const at::Tensor& owner, bool written) {
  LentStorage& storage = lend(owner.storage());
  storage.written |= written;
  if (storage.staged && written && !storage.before) {
    storage.before = eager_copy(storage.owner, c10::kCPU);
  }
  if (LentTensor* lent = tensors_.find(owner.unsafeGetTensorImpl())) {
    lent->written |= written;
    return lent->alias;
  }
  at::Tensor alias = alias_on(owner, engine_.device(), [&](const auto&) { return storage.alias; });
  shift_offset(alias, static_cast<int64_t>(storage.offset));
  if (term_ == Term::OneOp) mirror_requires_grad(owner, alias);
  return tensors_.add({owner, std::move(alias), written}).alias;
}

EngineLoan::LentStorage& EngineLoan::lend(const c10::Storage& owner) {
  if (LentStorage* lent = storages_.find(owner.unsafeGetStorageImpl())) return *lent;
  const c10::Device device = engine_.device();
  const auto mapped = locate(engine_, owner);
  c10::DataPtr bytes;
  if (!mapped) {
    audit::note_copy("staged for the engine, which cannot map these bytes", owner.nbytes());
    const c10::Storage stage =
        at::empty({static_cast<int64_t>(owner.nbytes())}, at::dtype(at::kByte).device(device))
            .storage();
    copy_through_host(engine_, stage, owner, owner.nbytes());
    bytes = kept_by(stage, stage.data(), device);
  } else if (term_ == Term::Unbound) {
    bytes = kept_by(share_storage(owner, owner.device()), mapped->handle, device);
  } else {
    bytes = kept_by(owner, mapped->handle, device);  // In case the kernel keeps its operand.
  }
  const size_t offset = mapped ? mapped->offset : 0;
  // The size is tight: MPSGraph limits what lies between a view and the end of its storage.
  c10::Storage alias(c10::Storage::use_byte_size_t(), offset + owner.nbytes(), std::move(bytes),
                     refusing_allocator(storages_.size()), /*resizable=*/true);
  return storages_.add({owner, std::move(alias), offset, !mapped, false});
}

bool EngineLoan::make_room(const NeedsRoom& need) {
  if (need.slot + 1 >= kSlots || need.slot >= storages_.size()) return false;
  const LentStorage& lent = storages_[need.slot];
  if (!lent.written || !lent.owner.resizable()) return false;
  if (need.nbytes <= lent.offset + lent.owner.nbytes()) return false;
  queue::fence();
  resize_storage(lent.owner, need.nbytes - lent.offset);
  return true;
}

void EngineLoan::commit() {
  std::vector<c10::Storage> operands;
  bool watched = false;
  for (const LentStorage& lent : storages_) {
    operands.push_back(lent.owner);
    watched |= lent.staged || host_may_look(lent.owner);
  }
  queue::note_launch(engine_, std::move(operands));
  if (watched) queue::fence();
}

// Only the bytes that changed: the others may be read-only, or another operand's to write.
void EngineLoan::write_back(const LentStorage& lent) {
  const size_t nbytes = std::min(lent.before.nbytes(), lent.owner.nbytes());
  const c10::Storage after(c10::Storage::use_byte_size_t(), nbytes, host_allocator());
  // The kernel has run, and refusing now would lose its work.
  audit::note_unstoppable_copy("staged values written back", nbytes);
  copy_through_host(engine_, after, lent.alias, nbytes);
  const auto *was = static_cast<const char*>(lent.before.data()),
             *now = static_cast<const char*>(after.data());
  auto* bytes = static_cast<char*>(lent.owner.mutable_data());
  for (size_t i = 0; i < nbytes; ++i) {
    if (now[i] != was[i]) bytes[i] = now[i];
  }
}

void EngineLoan::settle() {
  for (const LentStorage& lent : storages_) {
    if (lent.before) write_back(lent);
  }
  if (term_ == Term::Unbound) return;
  for (const LentTensor& lent : tensors_) {
    if (!lent.written) continue;
    const at::Tensor now = rebuild_on(lent.alias, lent.owner.device());
    if (!same_view(lent.owner, now) || !lent.owner.storage().is_alias_of(now.storage())) {
      become(lent.owner, now);
    }
  }
}

at::Tensor EngineLoan::adopt(const at::Tensor& result, c10::Device device) {
  if (const LentTensor* lent = tensors_.find(result.unsafeGetTensorImpl())) return lent->owner;
  if (result.device() == engine_.device()) return rebuild_on(result, device);
  return shared_alias(result, device);
}

at::Tensor EngineLoan::rebuild_on(const at::Tensor& native, c10::Device device) {
  size_t offset = 0;
  at::Tensor result = alias_on(native, device, [&](const c10::Storage& bytes) {
    LentStorage* lent = storages_.find(bytes.unsafeGetStorageImpl());
    if (!lent) lent = &bring_home(bytes, device);
    offset = lent->offset;
    return lent->owner;
  });
  shift_offset(result, -static_cast<int64_t>(offset));
  return result;
}

EngineLoan::LentStorage& EngineLoan::bring_home(const c10::Storage& native, c10::Device device) {
  const size_t nbytes = native.data() ? native.nbytes() : 0;
  void* address = nbytes > 0 ? engine_.host_address(native) : nullptr;
  const c10::Storage home =
      address ? adopt_native(engine_, native, address, device)
              : c10::Storage(c10::Storage::use_byte_size_t(), nbytes, allocator_for(device), true);
  if (!address && nbytes > 0) {
    audit::note_unstoppable_copy("result born in the engine's own memory", nbytes);
    if (const auto mapped = locate(engine_, home)) {
      static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
      const c10::Storage target(c10::Storage::use_byte_size_t(), mapped->offset + nbytes,
                                c10::DataPtr(mapped->handle, engine_.device()));
      torch::jit::Stack stack{bytes_of(target, mapped->offset, nbytes), bytes_of(native, 0, nbytes),
                              false};
      const c10::DispatchKeySet dense(c10::DispatchKey::CPU);
      engine_.launch(copy, keys_on(dense, engine_.device().type()), &stack);
    } else {
      copy_through_host(engine_, home, native, nbytes);
    }
  }
  queue::note_launch(engine_, {home});
  return storages_.add({home, native, 0, false, false});
}

}  // namespace unimem
