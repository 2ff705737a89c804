#include "tensor/loan.h"

#include "engines/engine.h"
#include "pool/allocators.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

// Elsewhere only the loads of 16-byte elements do, so a checkpoint at an odd offset stays in place.
#ifdef __APPLE__
constexpr bool kKernelsNeedAlignedElements = true;
#else
constexpr bool kKernelsNeedAlignedElements = false;
#endif

void note_use(Location& location, const at::Tensor& operand, bool keeps_to_its_elements) {
  const size_t first = keeps_to_its_elements ? operand.storage_offset() * operand.itemsize() : 0;
  const size_t size = !keeps_to_its_elements    ? storage_of(operand).nbytes()
                      : operand.is_contiguous() ? operand.nbytes()
                                                : byte_range_of(operand).size();
  location.first = std::min(location.first, first);
  location.last = std::max(location.last, first + size);
  location.used += keeps_to_its_elements ? operand.nbytes() : size;
}

}  // namespace

Loan::Loan(Engine* engine, Kernel kernel, SpareAliases* spares)
    : engine_(engine),
      device_(engine ? engine->device() : c10::kCPU),
      kernel_(kernel),
      spares_(spares) {}

void Loan::check_dtype(const Engine* engine, const at::Tensor& tensor) {
  TORCH_CHECK_TYPE(!engine || engine->supports(tensor.scalar_type()), "The engine lacks ",
                   tensor.scalar_type(), ". Convert the tensor, or pass engine=\"cpu\".");
}

void Loan::declare(const at::Tensor& owner, Role role) {
  Intent intent = role == Role::Reads || role == Role::Reshapes ? Intent::Read : Intent::Write;
  size_t storage = 0;
  if (is_dense(owner)) [[likely]] {
    if (role == Role::Fills && covers_storage(owner)) intent = Intent::Overwrite;
    storage = declare_storage(storage_of(owner), intent, owner.itemsize());
    if (engine_)
      note_use(locations_[storage], owner, kernel_ == Kernel::Torchs && role != Role::Reshapes);
  } else {
    if (role == Role::Reshapes)
      intent = Intent::Write;  // A sparse tensor's shape is in its indices.
    for_each_part(owner, [&](const at::Tensor& part) {
      const size_t position = declare_storage(part.storage(), intent, part.itemsize());
      if (engine_) note_use(locations_[position], part, /*keeps_to_its_elements=*/false);
    });
  }
  if (LentTensor* lent = tensors_.of_owner(owner.unsafeGetTensorImpl())) {
    lent->role = std::max(lent->role, role);
    return;
  }
  tensors_.add({owner.unsafeGetTensorImpl(), role, storage});
}

size_t Loan::declare_storage(const c10::Storage& owner, Intent intent, size_t itemsize) {
  c10::StorageImpl* impl = owner.unsafeGetStorageImpl();
  if (const LentStorage* lent = storages_.of_owner(impl)) {
    const size_t position = lent - storages_.begin();
    Intent& known = uses_.list[position].intent;
    if (known != Intent::Read || intent != Intent::Read) known = Intent::Write;
    if (engine_) {
      locations_[position].alignment = std::max(locations_[position].alignment, itemsize);
    } else if (itemsize == 16) {
      realign(*impl, itemsize);
    }
    return position;
  }
  if (!engine_) {
    // Other code than torch's may view doubles as complex numbers, whose loads need 16 bytes.
    const size_t alignment = itemsize == 8 && kernel_ != Kernel::Torchs ? 16 : itemsize;
    if (reinterpret_cast<uintptr_t>(impl->data()) & (alignment - 1)) [[unlikely]] {
      if (alignment == 16 || kKernelsNeedAlignedElements) realign(*impl, alignment);
    }
  }
  LentStorage& lent = storages_.add({impl});
  if (spares_ && spares_->has_more()) [[likely]] {
    lent.spare = &spares_->take();
  } else {
    lent.made = SpareAliases::borrowed_storage();
  }
  Use& use = uses_.list.emplace_back(Use{impl, intent});
  if (engine_) locations_.push_back({itemsize});
  if (!spares_) extras().storages.push_back(owner);
  if (kernel_ == Kernel::Other && spares_) [[unlikely]] {
    // Its alias tells of a write that the schema does not, where torch has a hook for that.
    if (engine_ || !internals::kHasMaterializers) {
      use.intent = Intent::Write;
    } else {
      use.alias = lent.alias().unsafeGetStorageImpl();
    }
  }
  return storages_.size() - 1;
}

void Loan::note_lookup(const at::Tensor& table, size_t nbytes) {
  const LentTensor* lent = tensors_.of_owner(table.unsafeGetTensorImpl());
  if (lent && engine_) locations_[lent->storage].looked_up = std::max<size_t>(nbytes, 1);
}

// Metal's convolutions copy a weight that has a storage offset.
void Loan::note_filters(const at::Tensor& weight) {
  const LentTensor* lent = tensors_.of_owner(weight.unsafeGetTensorImpl());
  if (lent && weight.storage_offset() == 0) locations_[lent->storage].wants_own_buffer = true;
}

void Loan::point_aliases_at_the_host() {
  for (LentStorage& lent : storages_) point_alias(lent, {const_cast<void*>(lent.owner->data()), 0});
}

void Loan::open_for_engine() {
  for (Location& location : locations_)
    location.alignment = std::max(location.alignment, engine_->alignment());
  for_engine(*engine_, uses_, locations_);
  for (size_t i = 0; i < storages_.size(); ++i) {
    LentStorage& lent = storages_[i];
    if (locations_[i].bytes) {
      point_alias(lent, *locations_[i].bytes);
      if (locations_[i].is_a_part) lent.alias().set_nbytes(locations_[i].block->nbytes);
      continue;
    }
    const bool written = uses_.list[i].intent != Intent::Read;
    Location& location = locations_[i];
    location.bound_part(lent.owner->nbytes());
    extras().stages.push_back(
        std::make_unique<Stage>(*engine_, *lent.owner, location.first, location.last, written));
    lent.offset = -location.first;
    lent.made = extras().stages.back()->alias();
    lent.data = lent.made.data();
  }
}

void Loan::write_stages_back() {
  if (!extras_) [[likely]]
    return;
  for (const auto& stage : std::exchange(extras_->stages, {})) stage->write_back();
}

// The size is tight: MPSGraph limits what lies between a view and the end of its storage.
void Loan::point_alias(LentStorage& lent, NativeBytes bytes) {
  c10::StorageImpl& alias = *lent.alias().unsafeGetStorageImpl();
  const bool resizable = lent.owner->resizable();
  internals::replace_address(alias, bytes.handle);
  internals::pointer_of(alias).unsafe_set_device(device_);
  alias.set_nbytes(bytes.offset + lent.owner->nbytes());
  // Some kernels grow a storage without asking whether it is resizable.
  const bool may_grow = spares_ && resizable && bytes.offset == 0;
  alias.set_allocator(!engine_   ? host_allocator()
                      : may_grow ? engine_->allocator()
                                 : refusing_allocator());
  alias.set_resizable(resizable);
  lent.data = bytes.handle;
  lent.offset = bytes.offset;
}

const at::Tensor& Loan::alias_of(const at::Tensor& owner) {
  LentTensor& lent = *tensors_.of_owner(owner.unsafeGetTensorImpl());
  if (lent.alias().defined()) return lent.alias();
  if (!is_dense(owner)) [[unlikely]] {
    lent.made = structured_alias(owner);
  } else if (LentStorage& storage = storages_[lent.storage]; takes_spare(owner, storage)) {
    lent.spare = &storage.spare->tensor;
  } else {
    lent.made = new_alias(owner, storage);
  }
  if (spares_) mirror_requires_grad(owner, lent.alias());
  return lent.alias();
}

const c10::Storage& Loan::alias_of(const c10::Storage& owner) {
  return storages_.of_owner(owner.unsafeGetStorageImpl())->alias();
}

// The first tensor on a storage gets the spare that the alias storage came with.
bool Loan::takes_spare(const at::Tensor& owner, LentStorage& storage) {
  if (storage.made || std::exchange(storage.has_lent_spare, true)) return false;
  const at::Tensor& alias = storage.spare->tensor;
  reshape_as_alias_of(*alias.unsafeGetTensorImpl(), *owner.unsafeGetTensorImpl(), device_);
  shift_offset(alias, static_cast<int64_t>(storage.offset));
  return true;
}

at::Tensor Loan::new_alias(const at::Tensor& owner, const LentStorage& storage) {
  at::Tensor alias = alias_on(owner, device_, [&](const c10::Storage&) { return storage.alias(); });
  shift_offset(alias, static_cast<int64_t>(storage.offset));
  return alias;
}

at::Tensor Loan::structured_alias(const at::Tensor& owner) {
  if (kernel_ != Kernel::Torchs || engine_ || !is_coo_or_compressed(owner)) {
    return alias_on(owner, device_, [this](const c10::Storage& bytes) { return alias_of(bytes); });
  }
  const auto of_part = [this](const at::Tensor& part) {
    LentStorage& storage = *storages_.of_owner(part.storage().unsafeGetStorageImpl());
    return takes_spare(part, storage) ? storage.spare->tensor : new_alias(part, storage);
  };
  return sparse_alias_on(owner, device_, of_part, spares_->take_shell(owner));
}

}  // namespace unimem
