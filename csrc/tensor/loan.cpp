#include "tensor/loan.h"

#include "engines/engine.h"
#include "engines/native_results.h"
#include "engines/queue.h"
#include "pool/allocators.h"
#include "storage/copy_on_write.h"
#include "storage/shared_bytes.h"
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

[[gnu::noinline]] void own_if_kept(c10::StorageImpl* owner, const c10::Storage& alias,
                                   c10::Device device) {
  if (alias.use_count() == 1 || alias.data_ptr().get_context()) return;
  alias.set_data_ptr_noswap(owning(another_reference(owner), alias.data(), device));
}

[[gnu::noinline]] at::Tensor new_alias(const at::Tensor& owner, c10::Device device,
                                       const c10::Storage& bytes) {
  return alias_on(owner, device, [&](const c10::Storage&) { return bytes; });
}

}  // namespace

Loan::Loan(Engine* engine, Term term)
    : engine_(engine),
      device_(C10_UNLIKELY(engine) ? engine->device() : c10::kCPU),
      term_(term),
      spares_(term == Term::Open ? nullptr : &SpareAliases::of_this_thread()),
      first_spare_(spares_ ? spares_->taken() : 0) {
  if (term == Term::Open) queue::fence();
}

[[gnu::flatten]] Loan::~Loan() {
  if (tables_) [[unlikely]]
    drop_aliases();
  if (!joined_.empty()) [[unlikely]]
    part_storages();
  if (!spares_) return;
  spares_->give_back(first_spare_, [this](c10::StorageImpl* owner, const c10::Storage& alias) {
    own_if_kept(owner, alias, device_);
  });
}

[[gnu::flatten, gnu::noinline]] void Loan::drop_aliases() {
  for (LentTensor& lent : tables().tensors) {
    if (spares_ && is_coo_or_compressed(lent.alias))
      spares_->give_back_shell(std::move(lent.alias));
    lent.alias.reset();
  }
  for (LentStorage& lent : tables().storages) {
    if (!lent.spare) own_if_kept(lent.owner.unsafeGetStorageImpl(), lent.alias, device_);
    lent.alias = {};
  }
}

[[gnu::flatten, gnu::noinline]] at::Tensor Loan::dense_alias(const at::Tensor& owner,
                                                             const LentStorage& storage) {
  at::Tensor alias;
  if (storage.spare && storage.spare->use_count() == 1) {
    alias = *storage.spare;
    reshape_as_alias_of(*alias.unsafeGetTensorImpl(), *owner.unsafeGetTensorImpl(), device_);
  } else {
    alias = new_alias(owner, device_, storage.alias);
  }
  shift_offset(alias, static_cast<int64_t>(storage.offset));
  return alias;
}

at::Tensor Loan::structured_alias(const at::Tensor& owner) {
  if (term_ != Term::TorchKernel || engine_ || !is_coo_or_compressed(owner)) {
    return alias_on(owner, device_, [this](const auto& bytes) { return lend(bytes); });
  }
  const auto alias_of = [this](const at::Tensor& part) {
    return dense_alias(part, lend_storage(part.storage(), part.itemsize()));
  };
  return sparse_alias_on(owner, device_, alias_of, spares_->take_shell(owner));
}

at::Tensor Loan::lend(at::Tensor owner, bool written) {
  LentStorage* storage = nullptr;
  if (is_dense(owner)) {
    storage = &lend_storage(owner.storage(), owner.itemsize());
    storage->written |= written;
    if (written && storage->stage) storage->stage->will_write();
  }
  if (LentTensor* lent = tables().tensors.of_owner(owner.unsafeGetTensorImpl())) {
    lent->written |= written;
    return lent->alias;
  }
  at::Tensor alias = storage ? dense_alias(owner, *storage) : structured_alias(owner);
  if (term_ != Term::Open) mirror_requires_grad(owner, alias);
  const size_t position = storage ? storage - tables().storages.begin() : 0;
  return tables().tensors.add({std::move(owner), std::move(alias), written, position}).alias;
}

c10::Storage Loan::lend(const c10::Storage& owner) {
  return lend_storage(owner, /*itemsize=*/1).alias;
}

void Loan::lend(std::span<PlainOperand> operands, Aliases kind) {
  plain_ = operands;
  c10::DispatchKeySet bare(c10::DispatchKey::CPU);
  if (engine_) [[unlikely]]
    bare = keys_on(bare, device_.type());
  for (PlainOperand& operand : operands) {
    const at::Tensor& alias = spare_over(*operand.owned.storage, operand.bytes);
    c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
    operand.lent = {&impl, impl.unsafe_storage().unsafeGetStorageImpl()};
    if (kind == Aliases::Bare) {
      reshape_as_bare_alias_of(impl, *operand.owned.tensor, device_, bare);
    } else {
      reshape_as_alias_of(impl, *operand.owned.tensor, device_);
      mirror_requires_grad(*operand.owner, alias);
    }
    shift_offset(alias, static_cast<int64_t>(operand.bytes.offset));
    operand.alias = operand.first_on_storage = &alias;
  }
}

[[gnu::noinline]] void Loan::join_storages() {
  joined_ = plain_;
  for (PlainOperand& operand : joined_) {
    const PlainOperand* first = joined_.data();
    while (first->owned.storage != operand.owned.storage) ++first;
    if (first == &operand) continue;
    operand.first_on_storage = first->alias;
    operand.lent.storage = first->lent.storage;
    operand.lent.tensor->set_storage_keep_dtype(spares_->given_to(*first->alias));
  }
}

// So that the spares can be used again. One that a kernel kept stays as it is.
[[gnu::noinline]] void Loan::part_storages() {
  for (const PlainOperand& operand : joined_) {
    const at::Tensor& alias = *operand.alias;
    if (&alias != operand.first_on_storage && alias.use_count() == 1 &&
        alias.weak_use_count() == 1) {
      alias.unsafeGetTensorImpl()->set_storage_keep_dtype(spares_->given_to(alias));
    }
  }
}

[[gnu::noinline]] void Loan::enter_plain_operands() {
  for (const auto& [owner, owned, written, bytes, alias, insides, first] :
       std::exchange(plain_, {})) {
    auto& [storages, tensors] = tables();
    const c10::Storage& given = spares_->given_to(*first);
    LentStorage* lent =
        alias == first ? &storages.add({owner->storage(), given, bytes.handle, bytes.offset, alias})
                       : storages.of_alias(given.unsafeGetStorageImpl());
    lent->written |= written;
    tensors.add({*owner, *alias, written, static_cast<size_t>(lent - storages.begin())});
  }
}

[[gnu::flatten, gnu::noinline]] Loan::LentStorage& Loan::lend_storage(const c10::Storage& owner,
                                                                      size_t itemsize) {
  if (LentStorage* lent = tables().storages.of_owner(owner.unsafeGetStorageImpl())) return *lent;
  return engine_ ? lend_to_gpu(owner, itemsize) : lend_to_cpu(owner);
}

Loan::LentStorage& Loan::lend_to_cpu(const c10::Storage& owner) {
  if (term_ == Term::TorchKernel && !is_shared(owner) && !is_cow(owner) &&
      owner.device_type() != c10::kCPU) {
    return borrow(owner, {const_cast<void*>(owner.data()), 0});
  }
  return share_with_cpu(owner);
}

[[gnu::noinline]] Loan::LentStorage& Loan::share_with_cpu(const c10::Storage& owner) {
  // If the kernel writes although its schema does not say so, a copy-on-write alias copies by
  // itself.
  c10::Storage alias = term_ == Term::Open ? c10::Storage() : another_cow_holder(owner, c10::kCPU);
  if (!alias) alias = share_storage(owner, c10::kCPU);
  const void* data = alias.data();
  return tables().storages.add({owner, std::move(alias), data});
}

[[gnu::noinline]] Loan::LentStorage& Loan::lend_to_gpu(const c10::Storage& owner, size_t itemsize) {
  const std::optional<NativeBytes> found = bring_within_reach(*engine_, owner, itemsize);
  if (!found) {
    auto stage = std::make_unique<Stage>(*engine_, owner);
    LentStorage& lent = tables().storages.add({owner, stage->alias(), stage->alias().data()});
    lent.stage = std::move(stage);
    return lent;
  }
  LentStorage& lent = borrow(owner, *found);
  if (term_ == Term::Open) lent.alias.set_data_ptr_noswap(owning(owner, found->handle, device_));
  return lent;
}

// Some kernels grow a storage without asking whether it is resizable.
c10::Allocator* Loan::allocator_to_grow(bool resizable, NativeBytes bytes) const {
  if (!engine_) [[likely]]
    return host_allocator();
  const bool may_grow = term_ != Term::Open && resizable && bytes.offset == 0;
  return may_grow ? engine_->allocator() : refusing_allocator();
}

// The size is tight: MPSGraph limits what lies between a view and the end of its storage.
const at::Tensor& Loan::spare_over(c10::StorageImpl& owner, NativeBytes bytes) {
  return spares_->take(owner, bytes.handle, bytes.offset + owner.nbytes(), device_,
                       allocator_to_grow(owner.resizable(), bytes));
}

Loan::LentStorage& Loan::borrow(const c10::Storage& owner, NativeBytes bytes) {
  if (has_spares(1)) {
    const at::Tensor& spare = spare_over(*owner.unsafeGetStorageImpl(), bytes);
    return tables().storages.add({owner, spare.storage(), bytes.handle, bytes.offset, &spare});
  }
  c10::Storage alias =
      alias_storage({bytes.handle, c10::kCPU}, bytes.offset + owner.nbytes(), owner.resizable());
  alias.set_data_ptr_noswap({bytes.handle, device_});
  alias.unsafeGetStorageImpl()->set_allocator(allocator_to_grow(owner.resizable(), bytes));
  return tables().storages.add({owner, std::move(alias), bytes.handle, bytes.offset});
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

}  // namespace unimem
