// Tensors that each thread's loans use again and again as aliases, since making one costs more than
// a small kernel does. A kernel may call another unimem op, so they are taken and returned as on a
// stack.
#pragma once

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
  const at::Tensor* next() const { return aliases_.get() + taken_; }

  // A tensor with a storage of its own, which points at `data` without owning it. `owner` must
  // outlive the loan.
  const at::Tensor& take(const c10::Storage& owner, const void* data, size_t nbytes,
                         c10::Device device, c10::Allocator* allocator, bool resizable) {
    at::Tensor& alias = aliases_[taken_];
    if (!alias.defined()) {
      alias = at::detail::make_tensor<c10::TensorImpl>(
          c10::TensorImpl::VIEW, alias_storage({nullptr, c10::kCPU}, 0, false),
          c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>());
    }
    c10::StorageImpl& storage =
        *alias.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
    storage.set_data_ptr_noswap({const_cast<void*>(data), device});
    storage.set_nbytes(nbytes);
    storage.set_allocator(allocator);
    storage.set_resizable(resizable);
    lent_[taken_++] = {owner.unsafeGetStorageImpl(), &storage};
    return alias;
  }

  // The owner for which `alias` was taken, from position `first` on. Null if there is none.
  c10::StorageImpl* owner_of(const c10::Storage& alias, size_t first) const {
    for (size_t i = first; i < taken_; ++i) {
      if (lent_[i].alias == alias.unsafeGetStorageImpl()) return lent_[i].owner;
    }
    return nullptr;
  }

  // Takes back all but the first `count`. One that was changed, or that somebody kept, is let go,
  // and `orphaned` is told of its owner and its storage if that is still the one that it came with.
  template <typename Orphaned>
  void give_back(size_t count, const Orphaned& orphaned) {
    while (taken_ > count) {
      const auto [owner, storage] = lent_[--taken_];
      at::Tensor& alias = aliases_[taken_];
      c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
      const bool intact = impl.unsafe_storage().unsafeGetStorageImpl() == storage;
      if (intact && alias.use_count() == 1 && alias.weak_use_count() == 1 &&
          impl.unsafe_storage().use_count() == 1 && !storage->data_ptr().get_context()) {
        if (impl.autograd_meta()) impl.set_autograd_meta(nullptr);
        // A factory swaps a result whose counter is shared for a new tensor, unknown to the tracer.
        impl.set_version_counter(c10::VariableVersion::DISABLED);
        continue;
      }
      const c10::Storage kept = intact ? impl.unsafe_storage() : c10::Storage();
      alias.reset();
      if (kept) orphaned(owner, kept);
    }
  }

 private:
  static constexpr size_t kMost = 2048;  // An optimizer's foreach op brings a few lists of weights.

  struct Lent {
    c10::StorageImpl* owner;
    c10::StorageImpl* alias;
  };

  const std::unique_ptr<at::Tensor[]> aliases_{new at::Tensor[kMost]};
  const std::unique_ptr<Lent[]> lent_{new Lent[kMost]};
  size_t taken_ = 0;
};

}  // namespace unimem
