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

[[gnu::noinline]] void own_if_kept(c10::StorageImpl* owner, const c10::Storage& alias,
                                   c10::Device device) {
  if (alias.use_count() == 1 || alias.data_ptr().get_context()) return;
  alias.set_data_ptr_noswap(owning(another_reference(owner), alias.data(), device));
}

void shift_offset(const at::Tensor& tensor, int64_t nbytes) {
  if (nbytes == 0) [[likely]]
    return;
  const auto item = static_cast<int64_t>(tensor.itemsize());
  const int64_t offset = tensor.storage_offset() + nbytes / item;
  TORCH_CHECK(nbytes % item == 0 && offset >= 0,
              "The tensor's bytes are not aligned to its dtype.");
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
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

[[gnu::noinline]] void Loan::drop_aliases() {
  for (LentTensor& lent : tables().tensors) lent.alias.reset();
  for (LentStorage& lent : tables().storages) {
    if (!lent.spare) own_if_kept(lent.owner.unsafeGetStorageImpl(), lent.alias, device_);
    lent.alias = {};
  }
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
  at::Tensor alias;
  if (storage && storage->spare && storage->spare->use_count() == 1) {
    alias = *storage->spare;
    reshape_as_alias_of(alias, owner, device_);
  } else {
    alias = alias_on(owner, device_, [this](const auto& bytes) { return lend(bytes); });
  }
  if (storage) shift_offset(alias, static_cast<int64_t>(storage->offset));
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
    const at::Tensor& owner = *operand.owner;
    const at::Tensor& alias = spare_over(storage_of(owner), operand.bytes);
    if (kind == Aliases::Bare) {
      reshape_as_bare_alias_of(alias, owner, device_, bare);
    } else {
      reshape_as_alias_of(alias, owner, device_);
      mirror_requires_grad(owner, alias);
    }
    shift_offset(alias, static_cast<int64_t>(operand.bytes.offset));
    operand.alias = operand.first_on_storage = &alias;
  }
}

[[gnu::noinline]] void Loan::join_storages() {
  joined_ = plain_;
  for (PlainOperand& operand : joined_) {
    const PlainOperand* first = joined_.data();
    while (storage_of(*first->owner).unsafeGetStorageImpl() !=
           storage_of(*operand.owner).unsafeGetStorageImpl())
      ++first;
    if (first == &operand) continue;
    operand.first_on_storage = first->alias;
    operand.alias->unsafeGetTensorImpl()->set_storage_keep_dtype(spares_->given_to(*first->alias));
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
  for (const auto& [owner, written, bytes, alias, first] : std::exchange(plain_, {})) {
    auto& [storages, tensors] = tables();
    const c10::Storage& given = spares_->given_to(*first);
    LentStorage* lent =
        alias == first ? &storages.add({owner->storage(), given, bytes.handle, bytes.offset, alias})
                       : storages.of_alias(given.unsafeGetStorageImpl());
    lent->written |= written;
    tensors.add({*owner, *alias, written, static_cast<size_t>(lent - storages.begin())});
  }
}

Loan::LentStorage& Loan::lend_storage(const c10::Storage& owner, size_t itemsize) {
  if (LentStorage* lent = tables().storages.of_owner(owner.unsafeGetStorageImpl())) return *lent;
  return engine_ ? lend_to_gpu(owner, itemsize) : lend_to_cpu(owner);
}

Loan::LentStorage& Loan::lend_to_cpu(const c10::Storage& owner) {
  // If the kernel writes although its schema does not say so, a copy-on-write alias copies by
  // itself.
  c10::Storage alias = term_ == Term::Open ? c10::Storage() : another_cow_holder(owner, c10::kCPU);
  if (!alias && term_ == Term::TorchKernel && !is_shared(owner) && !owner.device().is_cpu()) {
    return borrow(owner, {const_cast<void*>(owner.data()), 0});
  }
  if (!alias) alias = share_storage(owner, c10::kCPU);
  const void* data = alias.data();
  return tables().storages.add({owner, std::move(alias), data});
}

Loan::LentStorage& Loan::lend_to_gpu(const c10::Storage& owner, size_t itemsize) {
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
c10::Allocator* Loan::allocator_to_grow(const c10::Storage& owner, NativeBytes bytes) const {
  if (!engine_) [[likely]]
    return host_allocator();
  const bool may_grow = term_ != Term::Open && owner.resizable() && bytes.offset == 0;
  return may_grow ? engine_->allocator() : refusing_allocator();
}

// The size is tight: MPSGraph limits what lies between a view and the end of its storage.
const at::Tensor& Loan::spare_over(const c10::Storage& owner, NativeBytes bytes) {
  return spares_->take(owner, bytes.handle, bytes.offset + owner.nbytes(), device_,
                       allocator_to_grow(owner, bytes), owner.resizable());
}

Loan::LentStorage& Loan::borrow(const c10::Storage& owner, NativeBytes bytes) {
  if (has_spares(1)) {
    const at::Tensor& spare = spare_over(owner, bytes);
    return tables().storages.add({owner, spare.storage(), bytes.handle, bytes.offset, &spare});
  }
  c10::Storage alias =
      alias_storage({bytes.handle, c10::kCPU}, bytes.offset + owner.nbytes(), owner.resizable());
  alias.set_data_ptr_noswap({bytes.handle, device_});
  alias.unsafeGetStorageImpl()->set_allocator(allocator_to_grow(owner, bytes));
  return tables().storages.add({owner, std::move(alias), bytes.handle, bytes.offset});
}

void Loan::finish(Outcome outcome) {
  for (const PlainOperand& operand : plain_) {
    if (was_changed(operand)) [[unlikely]] {
      enter_plain_operands();
      break;
    }
  }
  if (engine_) [[unlikely]]
    keep_host_away();
  if (tables_) [[unlikely]]
    settle(outcome);
}

[[gnu::noinline]] void Loan::settle(Outcome outcome) {
  for (LentStorage& lent : tables().storages) {
    if (lent.stage) lent.stage->write_back();
  }
  if (term_ == Term::Open) return;
  for (LentStorage& lent : tables().storages) settle_storage(lent);
  for (const LentTensor& lent : tables().tensors) {
    // torch sets a new shape before it finds the bytes for it. An owner whose alias could not grow
    // keeps its old shape, and stays safe to use.
    if (outcome == Outcome::Returned || !is_half_resized(lent.alias)) settle_tensor(lent);
  }
}

// See Note [Wait when the host touches].
[[gnu::noinline]] void Loan::keep_host_away() {
  bool safe = term_ != Term::Open;
  if (!safe) const queue::Launch users_kernels(*engine_);
  const auto guard = [&](const c10::Storage& owner, bool written) {
    if (!safe) return;
    if (is_cow(owner)) queue::keep_cow(owner);
    safe = guard_from_host(owner, written || term_ == Term::OtherKernel);
  };
  for (const PlainOperand& operand : plain_) guard(storage_of(*operand.owner), operand.written);
  if (tables_) {
    for (const LentStorage& lent : tables_->storages) {
      if (!lent.stage) guard(lent.owner, lent.written);
    }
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

bool Loan::was_changed(const PlainOperand& operand) const {
  const at::Tensor &owner = *operand.owner, &alias = *operand.alias;
  const c10::StorageImpl* storage = storage_of(alias).unsafeGetStorageImpl();
  return storage != spares_->given_to(*operand.first_on_storage).unsafeGetStorageImpl() ||
         storage->data() != operand.bytes.handle ||
         (operand.written ? !same_view(owner, alias, operand.bytes.offset)
                          : owner.numel() != alias.numel());
}

void Loan::settle_tensor(const LentTensor& lent) {
  const at::Tensor &owner = lent.owner, &alias = lent.alias;
  if (!is_dense(owner)) {
    if (!lent.written || owner.is_nested()) return;
  } else if (!lent.written && owner.numel() == alias.numel()) {
    return;
  } else if (const LentStorage& storage = tables().storages[lent.storage];
             storage.alias_key() == alias.storage().unsafeGetStorageImpl() &&
             storage.owner_key() == owner.storage().unsafeGetStorageImpl()) {
    if (same_view(owner, alias, storage.offset)) return;
    if (storage.offset == 0 && same_elements(owner, alias)) {  // It was resized, as an `out` is.
      return owner.unsafeGetTensorImpl()->set_sizes_and_strides(alias.sizes(), alias.strides(),
                                                                alias.storage_offset());
    }
  }
  const at::Tensor changed = take_back_alias(alias, owner.device());
  if (is_dense(owner)) restore_keys(changed, owner);
  become(owner, changed);
}

[[gnu::flatten]] at::Tensor Loan::take_back(at::Tensor result, c10::Device device) {
  if (!result.defined()) return result;
  const bool fresh = is_sole_holder(result);
  if (!fresh) [[unlikely]] {
    for (const PlainOperand& operand : plain_) {
      if (operand.alias->is_same(result)) return *operand.owner;
    }
    enter_plain_operands();
    if (const auto* lent = tables().tensors.of_alias(result.unsafeGetTensorImpl()))
      return lent->owner;
  }
  if (device.is_cpu() || !has_plain_bytes(result) || result.device() != device_) return result;
  if (!fresh) return take_back_alias(result, device);
  if (engine_) [[unlikely]] {
    c10::StorageImpl& storage = *storage_of(result).unsafeGetStorageImpl();
    storage.set_data_ptr_noswap(
        take_back_bytes(*engine_, std::move(storage.mutable_data_ptr()), storage.nbytes(), device));
  }
  retag_in_place_unsafe(result, device);
  return result;
}

[[gnu::noinline]] at::Tensor Loan::take_back_alias(const at::Tensor& native, c10::Device device) {
  size_t offset = 0;
  at::Tensor result = alias_on(native, device, [&](const c10::Storage& bytes) {
    if (const LentStorage* lent = tables().storages.of_alias(bytes.unsafeGetStorageImpl())) {
      offset = lent->offset;
      return lent->owner.device() == device ? lent->owner : share_storage(lent->owner, device);
    }
    c10::Storage owner = engine_         ? take_back_bytes(*engine_, bytes, device)
                         : is_cow(bytes) ? cow_copy(bytes, device)
                                         : share_storage(bytes, device);
    // Recorded, so that results which view one buffer still do afterwards.
    return tables().storages.add({std::move(owner), bytes, bytes.data()}).owner;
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
