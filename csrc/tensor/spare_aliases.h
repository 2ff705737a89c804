// Tensors that each thread's loans use again and again as aliases, since making one costs more than
// a small kernel does. A kernel may call another unimem op, so they are taken and returned as on a
// stack.
#pragma once

#include "base/torch_internals.h"
#include "tensor/alias.h"

namespace unimem {

class SpareAliases {
 public:
  static SpareAliases& of_this_thread() {
    thread_local SpareAliases spares;
    return spares;
  }

  size_t taken() const { return taken_; }
  size_t left() const { return kMost - taken_; }

  // A tensor with a storage of its own, which points at `data` without owning it. Those that are
  // taken in a row lie in a row. `owner` must outlive the loan.
  const at::Tensor& take(c10::StorageImpl& owner, const void* data, size_t nbytes,
                         c10::Device device, c10::Allocator* allocator) {
    at::Tensor& alias = aliases_[taken_];
    Lent& lent = lent_[taken_];
    if (!alias.defined()) [[unlikely]]
      make(alias, lent.alias);
    c10::StorageImpl& storage = *lent.alias.unsafeGetStorageImpl();
    internals::replace_address(storage, const_cast<void*>(data));
    internals::pointer_of(storage).unsafe_set_device(device);
    storage.set_nbytes(nbytes);
    storage.set_allocator(allocator);
    storage.set_resizable(owner.resizable());
    lent.owner = &owner;
    ++taken_;
    return alias;
  }

  // The storage that take() gave `alias`. A kernel may have given it another since.
  const c10::Storage& given_to(const at::Tensor& alias) const {
    return lent_[&alias - aliases_.get()].alias;
  }

  // Takes back all but the first `count`. One that was changed, or that somebody kept, is let go,
  // and `orphaned` is told of its owner and of the storage that it came with.
  template <typename Orphaned>
  void give_back(size_t count, const Orphaned& orphaned) {
    while (taken_ > count) {
      Lent& lent = lent_[--taken_];
      at::Tensor& alias = aliases_[taken_];
      c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
      const c10::StorageImpl* storage = lent.alias.unsafeGetStorageImpl();
      if (impl.unsafe_storage().unsafeGetStorageImpl() == storage && alias.use_count() == 1 &&
          alias.weak_use_count() == 1 && lent.alias.use_count() == 2 &&
          !storage->data_ptr().get_context()) [[likely]] {
        forget_history(impl);
        continue;
      }
      const c10::Storage kept = std::move(lent.alias);
      c10::StorageImpl* owner = lent.owner;
      alias.reset();
      orphaned(owner, kept);
    }
  }

  // A sparse tensor with no parts, for sparse_alias_on(), or else an undefined one. torch's
  // constructors make parts, which costs more than the rest of a call.
  at::Tensor take_shell(const at::Tensor& model) {
    auto& shells = shells_[model.is_sparse()];
    return shells.empty() ? at::Tensor() : shells.pop_back_val();
  }

  void give_back_shell(at::Tensor alias) {
    auto& shells = shells_[alias.is_sparse()];
    if (alias.use_count() > 1 || alias.weak_use_count() > 1 || shells.size() == kMostShells) return;
    for_each_part(alias, [](const at::Tensor& part) { const_cast<at::Tensor&>(part).reset(); });
    forget_history(*alias.unsafeGetTensorImpl());
    shells.push_back(std::move(alias));
  }

 private:
  static constexpr size_t kMostShells = 4;
  static constexpr size_t kMost = 2048;  // An optimizer's foreach op brings a few lists of weights.

  struct Lent {
    c10::StorageImpl* owner;
    c10::Storage alias;
  };

  static void forget_history(c10::TensorImpl& impl) {
    if (impl.autograd_meta()) [[unlikely]]
      impl.set_autograd_meta(nullptr);
    // A factory swaps a result whose counter is shared for a new tensor, unknown to the tracer.
    if (impl.version_counter().enabled()) impl.set_version_counter(c10::VariableVersion::DISABLED);
  }

  [[gnu::cold, gnu::noinline]] static void make(at::Tensor& alias, c10::Storage& storage) {
    storage = alias_storage({nullptr, c10::kCPU}, 0, false);
    alias = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(storage),
                                                     c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                     caffe2::TypeMeta::Make<float>());
  }

  const std::unique_ptr<at::Tensor[]> aliases_{new at::Tensor[kMost]};
  const std::unique_ptr<Lent[]> lent_{new Lent[kMost]};
  size_t taken_ = 0;
  c10::SmallVector<at::Tensor, kMostShells> shells_[2];  // Compressed, then COO.
};

}  // namespace unimem
