#include "tensor/loan.h"

#include "base/flags.h"
#include "engines/engine.h"
#include "engines/queue.h"
#include "pool/allocators.h"
#include "pool/pool.h"
#include "storage/origins.h"
#include "storage/write_hook.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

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

Loan::Loan(Engine* engine, Term term)
    : engine_(engine),
      device_(engine ? engine->device() : c10::kCPU),
      term_(term),
      spares_(is_open_ended() ? nullptr : &SpareAliases::of_this_thread()),
      first_spare_(spares_ ? spares_->taken() : 0) {
  if (term == Term::Open) queue::synchronize();
}

Loan::~Loan() {
  if (!is_finished_) restore_unwritten(Outcome::Threw);
  if (!spares_) return;
  for (LentTensor& lent : tensors_) {
    if (!lent.made.defined()) continue;
    if (is_coo_or_compressed(lent.made)) spares_->give_back_shell(std::move(lent.made));
    lent.made.reset();
  }
  for (LentStorage& lent : std::span(storages_.begin(), access_.uses.size())) {
    if (lent.made) own_if_kept(lent, lent.made);
    if (!lent.spare) continue;
    if (term_ == Term::OtherKernel) {
      internals::set_materializer(*lent.spare->storage.unsafeGetStorageImpl(), nullptr);
    }
    if (SpareAliases::recycle(*lent.spare)) continue;
    lent.spare->tensor.reset();
    own_if_kept(lent, std::exchange(lent.spare->storage, {}));
  }
  spares_->give_back_all_but(first_spare_);
}

void Loan::own_if_kept(const LentStorage& lent, const c10::Storage& alias) {
  c10::StorageImpl& impl = *alias.unsafeGetStorageImpl();
  if (!impl.data_ptr().get_context()) {
    if (alias.use_count() == 1 && alias.getWeakStorageImpl().weak_use_count() <= 2) return;
    internals::set_materializer(impl, nullptr);
    if (const BlockRef block = engine_ ? locations_[&lent - storages_.begin()].block : BlockRef()) {
      return keep_alive(alias, block);
    }
    if (term_ == Term::OtherKernel && !engine_) {
      try {
        separate(*lent.owner);  // Its kernel expects to see later writes. The alias follows.
      } catch (const c10::OutOfMemoryError&) {
        // It then keeps the values that it has.
      }
    }
    return make_holder(alias, lent.owning(), Tie::AsItIs);
  }
  // The kernel may have shared the borrowed bytes, which gave them a Buffer that owns nothing.
  if (engine_ || !may_have_holder(impl) || impl.data() != lent.owner->data()) return;
  auto bytes = std::make_unique<c10::Storage>(alias_storage(lent.owning(), c10::kCPU, Tie::AsItIs));
  const Ownership lock;
  if (Holder* holder = holder_of(lock, impl); holder && !holder->buffer->original) {
    holder->buffer->origin = Origin::Foreign;
    holder->buffer->original = {bytes.release(),
                                [](void* kept) { delete static_cast<c10::Storage*>(kept); }};
  }
}

void Loan::declare(const at::Tensor& owner, Role role) {
  Intent intent = role == Role::Reads || role == Role::Reshapes ? Intent::Read : Intent::Write;
  size_t storage = 0;
  if (is_dense(owner)) [[likely]] {
    if (role == Role::Fills && covers_storage(owner)) intent = Intent::Overwrite;
    storage = declare_storage(storage_of(owner), intent, owner.itemsize());
    if (engine_)
      note_use(locations_[storage], owner, term_ == Term::TorchKernel && role != Role::Reshapes);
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
  if (is_open_ended()) extras().tensors.push_back(owner);
}

size_t Loan::declare_storage(const c10::Storage& owner, Intent intent, size_t itemsize) {
  c10::StorageImpl* impl = owner.unsafeGetStorageImpl();
  if (const LentStorage* lent = storages_.of_owner(impl)) {
    const size_t position = lent - storages_.begin();
    Intent& known = access_.uses[position].intent;
    if (known != Intent::Read || intent != Intent::Read) known = Intent::Write;
    if (engine_)
      locations_[position].alignment = std::max(locations_[position].alignment, itemsize);
    return position;
  }
  if (!engine_ && flags::cpu_needs_alignment.load(std::memory_order_relaxed))
    realign(*impl, itemsize);
  LentStorage& lent = storages_.add({impl});
  if (spares_ && spares_->has_more()) [[likely]] {
    lent.spare = &spares_->take();
  } else {
    lent.made = SpareAliases::borrowed_storage();
  }
  Access::Use& use = access_.uses.emplace_back(Access::Use{impl, intent});
  if (engine_) locations_.push_back({itemsize});
  if (is_open_ended()) extras().storages.push_back(owner);
  if (term_ == Term::OtherKernel) [[unlikely]] {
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

void Loan::open(bool leaves_bytes_alone) {
  if (engine_) {
    open_for_engine();
  } else {
    leaves_bytes_alone ? access_.begin() : for_host(access_);
    for (LentStorage& lent : storages_) {
      point_alias(lent, {const_cast<void*>(lent.owner->data()), 0});
      if (is_on_gpu(*lent.owner)) [[unlikely]]  // The host could not copy them to larger ones.
        lent.alias().unsafeGetStorageImpl()->set_allocator(refusing_allocator());
      if (term_ == Term::OtherKernel && may_have_holder(*lent.owner)) {
        watch_alias(*lent.alias().unsafeGetStorageImpl());
      }
    }
  }
  if (is_open_ended()) make_aliases_holders();
}

void Loan::open_for_engine() {
  for (Location& location : locations_)
    location.alignment = std::max(location.alignment, engine_->alignment());
  for_engine(*engine_, access_, locations_);
  if (term_ == Term::Queued) may_be_graphed_ = are_settled(*engine_, access_, locations_);
  for (size_t i = 0; i < storages_.size(); ++i) {
    LentStorage& lent = storages_[i];
    if (locations_[i].bytes) {
      point_alias(lent, *locations_[i].bytes);
      if (locations_[i].is_a_part) lent.alias().set_nbytes(locations_[i].block->nbytes);
      continue;
    }
    const bool written = access_.uses[i].intent != Intent::Read;
    Location& location = locations_[i];
    location.bound_part(lent.owner->nbytes());
    extras().stages.push_back(
        std::make_unique<Stage>(*engine_, *lent.owner, location.first, location.last, written));
    lent.offset = -location.first;
    lent.made = extras().stages.back()->alias();
    lent.data = lent.made.data();
  }
}

// The size is tight: MPSGraph limits what lies between a view and the end of its storage.
void Loan::point_alias(LentStorage& lent, NativeBytes bytes) {
  c10::StorageImpl& alias = *lent.alias().unsafeGetStorageImpl();
  const bool resizable = lent.owner->resizable();
  internals::replace_address(alias, bytes.handle);
  internals::pointer_of(alias).unsafe_set_device(device_);
  alias.set_nbytes(bytes.offset + lent.owner->nbytes());
  // Some kernels grow a storage without asking whether it is resizable.
  const bool may_grow = !is_open_ended() && resizable && bytes.offset == 0;
  alias.set_allocator(!engine_   ? host_allocator()
                      : may_grow ? engine_->allocator()
                                 : refusing_allocator());
  alias.set_resizable(resizable);
  lent.data = bytes.handle;
  lent.offset = bytes.offset;
}

void Loan::make_aliases_holders() {
  Access& readers = extras().readers;
  for (size_t i = 0; i < storages_.size(); ++i) {
    const LentStorage& lent = storages_[i];
    if (lent.made.data_ptr().get_context()) continue;  // It is staged.
    if (engine_ && locations_[i].block) {
      const BlockRef& block = locations_[i].block;
      keep_alive(lent.made, block);
      if (access_.uses[i].intent == Intent::Read) continue;
      block->may_be_replica = false;
      if (term_ == Term::Open) extras().written_blocks.emplace_back(block);
      continue;
    }
    const bool reads = access_.uses[i].intent == Intent::Read;
    Ownership lock;
    const bool stays_lazy = reads && must_separate(lock, holder_of(lock, *lent.owner));
    lock.unlock();
    make_holder(lent.made, lent.owning(), stays_lazy ? Tie::Reads : Tie::AsItIs);
    if (stays_lazy) readers.uses.push_back({lent.made.unsafeGetStorageImpl(), Intent::Read});
  }
  readers.begin();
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
  if (!is_open_ended()) mirror_requires_grad(owner, lent.alias());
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
  if (term_ != Term::TorchKernel || engine_ || !is_coo_or_compressed(owner)) {
    return alias_on(owner, device_, [this](const c10::Storage& bytes) { return alias_of(bytes); });
  }
  const auto of_part = [this](const at::Tensor& part) {
    LentStorage& storage = *storages_.of_owner(part.storage().unsafeGetStorageImpl());
    return takes_spare(part, storage) ? storage.spare->tensor : new_alias(part, storage);
  };
  return sparse_alias_on(owner, device_, of_part, spares_->take_shell(owner));
}

// Whether after_launch() has nothing to guard for this storage.
bool Loan::may_forget(size_t position) {
  if (!engine_) return true;
  const Location& location = locations_[position];
  if (term_ == Term::Open || !location.bytes) return false;
  if (location.block) return !location.is_uploading;
  const Ownership lock;
  c10::StorageImpl& storage = *storages_[position].owner;
  const Holder* holder = holder_of(lock, storage);
  return holder && holder->buffer->heap.value_or(pool::kPinned) != pool::kPinned &&
         holder->buffer->holders_on_host == 0 && !is_exported(lock, storage) &&
         access_.uses[position].intent == Intent::Read;
}

void Loan::keep_only(const std::vector<at::Tensor>& owners) {
  Extras& kept = extras();
  std::unordered_set<const void*> wanted;
  for (const at::Tensor& owner : owners) {
    wanted.insert({owner.unsafeGetTensorImpl(), storage_of(owner).unsafeGetStorageImpl()});
  }
  for (LentTensor& lent : tensors_) {
    if (!wanted.contains(lent.owner)) lent.made.reset();
  }
  for (size_t i = 0; i < storages_.size(); ++i) {
    LentStorage& lent = storages_[i];
    if (!may_forget(i)) wanted.insert(lent.owner);
    if (wanted.contains(lent.owner)) continue;
    if (engine_) locations_[i] = {};
    kept.forgotten.push_back(lent.owning().getWeakStorageImpl());
    kept.forgotten.push_back(std::exchange(lent.made, {}).getWeakStorageImpl());
  }
  kept.tensors = owners;
  std::erase_if(kept.storages, [&](const c10::Storage& storage) {
    return !wanted.contains(storage.unsafeGetStorageImpl());
  });
}

std::vector<at::Tensor> lend_all(Loan& loan, const std::vector<at::Tensor>& tensors,
                                 const std::unordered_set<size_t>& written,
                                 const std::unordered_set<size_t>& returned) {
  const Engine* engine = loan.engine();
  for (size_t i = 0; const at::Tensor& tensor : tensors) {
    TORCH_CHECK_TYPE(on_unimem(tensor), "lend() takes unimem tensors, and got one on ",
                     tensor.device(), ". Move it with .to(\"unimem\"), which copies nothing.");
    TORCH_CHECK_TYPE(is_dense(tensor) && has_plain_bytes(tensor),
                     "lend() takes plain dense tensors. Lend the tensors inside this one.");
    TORCH_CHECK_TYPE(!engine || engine->supports(tensor.scalar_type()), "The engine lacks ",
                     tensor.scalar_type(), ". Convert the tensor, or pass engine=\"cpu\".");
    loan.declare(tensor, written.contains(i++) ? Loan::Role::Writes : Loan::Role::Reads);
  }
  loan.open();
  std::vector<at::Tensor> aliases, kept;
  for (const at::Tensor& tensor : tensors) {
    if (returned.contains(aliases.size())) kept.push_back(tensor);
    aliases.push_back(loan.alias_of(tensor));
  }
  loan.keep_only(kept);
  return aliases;
}

}  // namespace unimem
