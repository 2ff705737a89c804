#include "tensor/open_loan.h"

#include <c10/util/ScopeExit.h>

#include "engines/engine.h"
#include "ordering/queue.h"
#include "pool/pool.h"
#include "tensor/parts.h"

namespace unimem {

OpenLoan::OpenLoan(Engine* engine, Work work)
    : Loan(engine, Kernel::Other, /*spares=*/nullptr), work_(work) {
  if (work == Work::Block) queue::synchronize();
}

void OpenLoan::declare(const at::Tensor& owner, Role role) {
  owners_.push_back(owner);
  Loan::declare(owner, role);
}

void OpenLoan::open() {
  if (engine_) {
    open_for_engine();
    is_graphed_ = wants_a_graph_ && are_settled(*engine_, uses_, locations_);
  } else {
    // An alias may become a lazy holder, and has to stay where it is when its owner has been freed.
    for (size_t i = 0; i < storages_.size(); ++i) {
      if (uses_.list[i].intent == Intent::Read)
        uses_.list.push_back({storages_[i].made.unsafeGetStorageImpl(), Intent::Read});
    }
    for_host(uses_);
    point_aliases_at_the_host();
  }
  make_aliases_holders(borrowed_storages_, storages_.size());
  if (work_ == Work::Block) uses_.hand_to(Ownership(), kBlock);
}

void OpenLoan::make_aliases_holders(size_t first, size_t last) {
  for (size_t i = first; i < last; ++i) {
    const LentStorage& lent = storages_[i];
    if (lent.made.data_ptr().get_context()) continue;  // It is staged.
    const bool reads = uses_.list[i].intent == Intent::Read;
    if (engine_ && locations_[i].block) {
      keep_alive(lent.made, locations_[i].block);
      if (!reads) locations_[i].block->may_be_replica = false;
      continue;
    }
    Ownership lock;
    const bool stays_lazy = reads && must_separate(lock, holder_of(lock, *lent.owner));
    lock.unlock();
    make_holder(lent.made, lent.owning(), stays_lazy ? Tie::Reads : Tie::AsItIs);
  }
}

// Whether hand_to_queue() has nothing to guard for this storage.
bool OpenLoan::may_forget(size_t position) {
  if (!engine_) return true;
  const Location& location = locations_[position];
  if (work_ == Work::Block || !location.bytes) return false;
  if (location.block) return !location.is_uploading;
  const Ownership lock;
  c10::StorageImpl& storage = *storages_[position].owner;
  const Holder* holder = holder_of(lock, storage);
  return holder && holder->buffer->heap.value_or(pool::kPinned) != pool::kPinned &&
         holder->buffer->holders_on_host == 0 && !own_uses(lock, storage).has(kExport) &&
         uses_.list[position].intent == Intent::Read;
}

void OpenLoan::keep_only(const std::vector<at::Tensor>& owners) {
  Extras& kept = extras();
  std::unordered_set<const void*> wanted;
  for (const at::Tensor& owner : owners) {
    wanted.insert({owner.unsafeGetTensorImpl(), storage_of(owner).unsafeGetStorageImpl()});
  }
  for (LentTensor& lent : std::span(tensors_.begin() + borrowed_tensors_, tensors_.end())) {
    if (!wanted.contains(lent.owner)) lent.made.reset();
  }
  for (size_t i = borrowed_storages_; i < storages_.size(); ++i) {
    LentStorage& lent = storages_[i];
    if (!may_forget(i)) wanted.insert(lent.owner);
    if (wanted.contains(lent.owner)) continue;
    if (engine_) locations_[i] = {};
    kept.forgotten.push_back(lent.owning().getWeakStorageImpl());
    kept.forgotten.push_back(std::exchange(lent.made, {}).getWeakStorageImpl());
  }
  owners_ = owners;
  std::erase_if(kept.storages, [&](const c10::Storage& storage) {
    return !wanted.contains(storage.unsafeGetStorageImpl());
  });
}

void OpenLoan::check_lendable(const at::Tensor& tensor) const {
  TORCH_CHECK_TYPE(on_unimem(tensor), "lend() takes unimem tensors, and got one on ",
                   tensor.device(), ". Move it with .to(\"unimem\"), which copies nothing.");
  TORCH_CHECK_TYPE(is_dense(tensor) && has_plain_bytes(tensor),
                   "lend() takes plain dense tensors. Lend the tensors inside this one.");
  check_dtype(engine_, tensor);
}

std::vector<at::Tensor> OpenLoan::lend(const std::vector<at::Tensor>& tensors) {
  for (const at::Tensor& tensor : tensors) check_lendable(tensor), declare(tensor, Role::Writes);
  open();
  std::vector<at::Tensor> aliases;
  for (const at::Tensor& tensor : tensors) aliases.push_back(alias_of(tensor));
  keep_only({});
  return aliases;
}

std::vector<at::Tensor> OpenLoan::take_back_all(const std::vector<at::Tensor>& results,
                                                c10::Device device) {
  std::vector<at::Tensor> taken;
  ska::flat_hash_map<const void*, at::Tensor> seen;
  for (const at::Tensor& result : results) {
    at::Tensor& ours = seen[result.unsafeGetTensorImpl()];
    if (!ours.defined()) ours = take_back(result, device);
    taken.push_back(ours);
  }
  return taken;
}

bool OpenLoan::hand_to(Collective& work) {
  owners_.clear();  // Autograd and Module.to count a tensor's holders.
  const Ownership lock;
  uses_.hand_to(lock, kCollective, &work);
  return extras().stages.empty() && are_guarded(lock, uses_, locations_);
}

void OpenLoan::finish() {
  const auto end = c10::make_scope_exit([&] { uses_.end(); });
  if (engine_ && work_ == Work::Block) {
    static_cast<void>(queue::Launch(*engine_));  // For the user's kernels.
    queue::synchronize_device();
  } else if (engine_) {
    hand_to_queue(*engine_, uses_, locations_);
  }
  write_stages_back();
}

}  // namespace unimem
