#include "tensor/loan.h"

#include "engines/engine.h"
#include "engines/native_results.h"
#include "engines/queue.h"
#include "pool/allocators.h"
#include "storage/copy_on_write.h"
#include "storage/shared_bytes.h"
#include "storage/visibility.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

c10::Storage another_reference(c10::StorageImpl* storage) {
  return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage);
}

// A pointer for `alias` that owns the bytes behind it.
c10::DataPtr owning(const c10::Storage& owner, const void* alias, c10::Device device) {
  c10::DataPtr share = share_bytes(owner, device);
  return {const_cast<void*>(alias), share.release_context(), share.get_deleter(), device};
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

Loan::Loan(Engine* engine, Term term)
    : engine_(engine),
      device_(engine ? engine->device() : c10::kCPU),
      term_(term),
      spares_(term == Term::Open ? nullptr : &SpareAliases::of_this_thread()),
      first_spare_(spares_ ? spares_->taken() : 0) {
  if (term == Term::Open) queue::fence();
}

Loan::~Loan() {
  const auto own_if_kept = [&](c10::StorageImpl* owner, const c10::Storage& alias) {
    if (alias.use_count() == 1 || alias.data_ptr().get_context()) return;
    alias.set_data_ptr_noswap(owning(another_reference(owner), alias.data(), device_));
  };
  for (LentTensor& lent : tensors_) lent.alias.reset();
  for (LentStorage& lent : storages_) {
    const bool with_its_spare =
        lent.spare && lent.spare->storage().unsafeGetStorageImpl() == lent.alias_key();
    if (!with_its_spare) own_if_kept(lent.owner.unsafeGetStorageImpl(), lent.alias);
    lent.alias = {};
  }
  if (spares_) spares_->give_back(first_spare_, own_if_kept);
}

at::Tensor Loan::lend(at::Tensor owner, bool written) {
  LentStorage* storage = nullptr;
  if (is_dense(owner)) {
    storage = &lend_storage(owner.storage(), owner.itemsize());
    storage->written |= written;
    if (written && storage->stage) storage->stage->will_write();
  }
  if (LentTensor* lent = tensors_.of_owner(owner.unsafeGetTensorImpl())) {
    lent->written |= written;
    return lent->alias;
  }
  at::Tensor alias;
  if (storage && storage->spare && storage->spare->use_count() == 1) {
    alias = *storage->spare;
    reshape_as_alias_of(alias, owner, device_);
  } else {
    alias = alias_on(owner, device_, [this](const auto& bytes) { return lend(bytes); });
  }
  if (storage) shift_offset(alias, static_cast<int64_t>(storage->offset));
  if (term_ != Term::Open) mirror_requires_grad(owner, alias);
  const size_t position = storage ? storage - storages_.begin() : 0;
  return tensors_.add({std::move(owner), std::move(alias), written, position}).alias;
}

c10::Storage Loan::lend(const c10::Storage& owner) {
  return lend_storage(owner, /*itemsize=*/1).alias;
}

const at::Tensor& Loan::lend_bare(const at::Tensor& owner) {
  const c10::Storage& bytes = owner.storage();
  const at::Tensor& alias = spares_->take(bytes, bytes.data(), bytes.nbytes(), c10::kCPU,
                                          /*allocator=*/nullptr, /*resizable=*/false);
  reshape_as_bare_cpu_tensor(alias, owner);
  return alias;
}

at::ITensorListRef Loan::lend_bare(const at::ITensorListRef& owners) {
  const at::Tensor* aliases = spares_->next();
  for (const at::Tensor& owner : owners) lend_bare(owner);
  return at::TensorList(aliases, owners.size());
}

Loan::LentStorage& Loan::lend_storage(const c10::Storage& owner, size_t itemsize) {
  if (LentStorage* lent = storages_.of_owner(owner.unsafeGetStorageImpl())) return *lent;
  return engine_ ? lend_to_gpu(owner, itemsize) : lend_to_cpu(owner);
}

Loan::LentStorage& Loan::lend_to_cpu(const c10::Storage& owner) {
  // If the kernel writes although its schema does not say so, a copy-on-write alias copies by
  // itself.
  c10::Storage alias = term_ == Term::Open ? c10::Storage() : another_cow_holder(owner, c10::kCPU);
  if (!alias && term_ == Term::TorchKernel && !is_shared(owner) && !owner.device().is_cpu()) {
    return borrow(owner, {const_cast<void*>(owner.data()), 0}, host_allocator(), owner.resizable());
  }
  if (!alias) alias = share_storage(owner, c10::kCPU);
  const void* data = alias.data();
  return storages_.add({owner, std::move(alias), data});
}

Loan::LentStorage& Loan::lend_to_gpu(const c10::Storage& owner, size_t itemsize) {
  const std::optional<NativeBytes> found = bring_within_reach(*engine_, owner, itemsize);
  if (!found) {
    auto stage = std::make_unique<Stage>(*engine_, owner);
    LentStorage& lent = storages_.add({owner, stage->alias(), stage->alias().data()});
    lent.stage = std::move(stage);
    return lent;
  }
  // Some kernels grow a storage without asking whether it is resizable.
  const bool may_grow = term_ != Term::Open && owner.resizable() && found->offset == 0;
  LentStorage& lent = borrow(owner, *found, may_grow ? engine_->allocator() : refusing_allocator(),
                             owner.resizable());
  if (term_ == Term::Open) lent.alias.set_data_ptr_noswap(owning(owner, found->handle, device_));
  return lent;
}

Loan::LentStorage& Loan::borrow(const c10::Storage& owner, NativeBytes bytes,
                                c10::Allocator* allocator, bool resizable) {
  // The size is tight: MPSGraph limits what lies between a view and the end of its storage.
  const size_t nbytes = bytes.offset + owner.nbytes();
  if (has_spares(1)) {
    const at::Tensor& spare =
        spares_->take(owner, bytes.handle, nbytes, device_, allocator, resizable);
    return storages_.add({owner, spare.storage(), bytes.handle, bytes.offset, &spare});
  }
  c10::Storage alias = alias_storage({bytes.handle, c10::kCPU}, nbytes, resizable);
  alias.set_data_ptr_noswap({bytes.handle, device_});
  alias.unsafeGetStorageImpl()->set_allocator(allocator);
  return storages_.add({owner, std::move(alias), bytes.handle, bytes.offset});
}

void Loan::finish(Outcome outcome) {
  if (engine_) keep_host_away();
  for (LentStorage& lent : storages_) {
    if (lent.stage) lent.stage->write_back();
  }
  if (term_ == Term::Open) return;
  for (LentStorage& lent : storages_) settle_storage(lent);
  for (const LentTensor& lent : tensors_) {
    // torch sets a new shape before it finds the bytes for it. An owner whose alias could not grow
    // keeps its old shape, and stays safe to use.
    if (outcome == Outcome::Threw && is_half_resized(lent.alias)) continue;
    if (was_changed(lent)) become(lent.owner, take_back_alias(lent.alias, lent.owner.device()));
  }
}

// See Note [Wait when the host touches].
void Loan::keep_host_away() {
  bool safe = term_ != Term::Open;
  if (!safe) const queue::Launch users_kernels(*engine_);
  for (const LentStorage& lent : storages_) {
    if (lent.stage || !safe) continue;
    if (is_cow(lent.owner)) queue::keep_cow(lent.owner);
    safe = guard_from_host(lent.owner, lent.written || term_ == Term::OtherKernel);
  }
  if (!safe) queue::fence();
}

void Loan::settle_storage(LentStorage& lent) {
  if (lent.alias.data() == lent.data) return;
  const c10::Device device = lent.owner.device();
  const size_t nbytes = lent.alias.nbytes();
  c10::DataPtr grown = lent.alias.set_data_ptr({nullptr, device_});
  lent.alias.set_data_ptr_noswap({grown.get(), device_});
  if (engine_) {
    replace_bytes(lent.owner, take_back_bytes(*engine_, std::move(grown), nbytes, device), nbytes,
                  /*expected=*/lent.owner.data());
  } else {
    grown.unsafe_set_device(device);
    replace_bytes(lent.owner, std::move(grown), nbytes, /*expected=*/lent.data);
    lent.alias.set_data_ptr_noswap({const_cast<void*>(lent.owner.data()), device_});
  }
}

bool Loan::was_changed(const LentTensor& lent) {
  if (!is_dense(lent.owner)) return lent.written && !lent.owner.is_nested();
  const c10::TensorImpl& owner = *lent.owner.unsafeGetTensorImpl();
  const c10::TensorImpl& alias = *lent.alias.unsafeGetTensorImpl();
  if (!lent.written && owner.numel() == alias.numel()) return false;
  const LentStorage& storage = storages_[lent.storage];
  return storage.alias_key() != alias.storage().unsafeGetStorageImpl() ||
         storage.owner_key() != owner.storage().unsafeGetStorageImpl() ||
         !same_view(lent.owner, lent.alias, storage.offset);
}

at::Tensor Loan::take_back(at::Tensor result, c10::Device device) {
  if (!result.defined()) return result;
  if (const LentTensor* lent = tensors_.of_alias(result.unsafeGetTensorImpl())) return lent->owner;
  if (device.is_cpu() || !has_plain_bytes(result) || result.device() != device_) return result;
  if (!is_sole_holder(result)) return take_back_alias(result, device);
  if (engine_) {
    c10::StorageImpl& storage = *result.storage().unsafeGetStorageImpl();
    storage.set_data_ptr_noswap(
        take_back_bytes(*engine_, std::move(storage.mutable_data_ptr()), storage.nbytes(), device));
  }
  retag_in_place_unsafe(result, device);
  return result;
}

at::Tensor Loan::take_back_alias(const at::Tensor& native, c10::Device device) {
  size_t offset = 0;
  at::Tensor result = alias_on(native, device, [&](const c10::Storage& bytes) {
    if (const LentStorage* lent = storages_.of_alias(bytes.unsafeGetStorageImpl())) {
      offset = lent->offset;
      return lent->owner.device() == device ? lent->owner : share_storage(lent->owner, device);
    }
    if (tensors_.size() == 0 && spares_) {  // Operands were lent bare, if at all.
      if (auto* owner = spares_->owner_of(bytes, first_spare_)) return another_reference(owner);
    }
    c10::Storage owner = engine_         ? take_back_bytes(*engine_, bytes, device)
                         : is_cow(bytes) ? cow_copy(bytes, device)
                                         : share_storage(bytes, device);
    // Recorded, so that results which view one buffer still do afterwards.
    return storages_.add({std::move(owner), bytes, bytes.data()}).owner;
  });
  shift_offset(result, -static_cast<int64_t>(offset));
  return result;
}

std::vector<at::Tensor> lend_all(Loan& loan, const std::vector<at::Tensor>& tensors,
                                 const std::unordered_set<size_t>& returned) {
  const Engine* engine = loan.engine();
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(on_unimem(tensor), "lend() takes unimem tensors, and got one on ",
                     tensor.device(), ". Move it with .to(\"unimem\"), which copies nothing.");
    TORCH_CHECK_TYPE(is_dense(tensor) && has_plain_bytes(tensor),
                     "lend() takes plain dense tensors. Lend the tensors inside this one.");
    TORCH_CHECK_TYPE(!engine || engine->supports(tensor.scalar_type()), "The engine lacks ",
                     tensor.scalar_type(), ". Convert the tensor, or pass engine=\"cpu\".");
    // The kernel takes a raw pointer, and a write through it must not reach a copy-on-write twin.
    materialize(tensor.storage());
  }
  std::vector<at::Tensor> aliases;
  for (const at::Tensor& tensor : tensors) {
    const bool tracked = engine || returned.contains(aliases.size());
    aliases.push_back(tracked ? loan.lend(tensor, /*written=*/true)
                              : shared_alias(tensor, c10::kCPU));
  }
  return aliases;
}

std::vector<at::Tensor> take_back_all(Loan& loan, const std::vector<at::Tensor>& results,
                                      c10::Device device) {
  std::vector<at::Tensor> taken;
  ska::flat_hash_map<const void*, at::Tensor> seen;
  for (const at::Tensor& result : results) {
    at::Tensor& ours = seen[result.unsafeGetTensorImpl()];
    if (!ours.defined()) ours = loan.take_back(result, device);
    taken.push_back(ours);
  }
  return taken;
}

}  // namespace unimem
