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
  bool has_more() const { return taken_ < kMost; }

  struct Spare {
    at::Tensor tensor;
    c10::Storage storage;  // The one that the tensor came with. It owns no bytes.
  };

  Spare& take() {
    Spare& spare = spares_[taken_];
    if (!spare.tensor.defined()) [[unlikely]] {
      spare.storage = borrowed_storage();
      spare.tensor = at::detail::make_tensor<c10::TensorImpl>(
          c10::TensorImpl::VIEW, c10::Storage(spare.storage),
          c10::DispatchKeySet(c10::DispatchKey::CPU), caffe2::TypeMeta::Make<float>());
    }
    ++taken_;
    return spare;
  }

  static c10::Storage borrowed_storage() {
    return {c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, c10::kCPU)};
  }

  // Makes the spare fit for its next loan. If it was changed, or somebody kept it, this is false.
  static bool recycle(Spare& spare) {
    c10::TensorImpl& impl = *spare.tensor.unsafeGetTensorImpl();
    const c10::StorageImpl* storage = spare.storage.unsafeGetStorageImpl();
    if (impl.unsafe_storage().unsafeGetStorageImpl() != storage || spare.tensor.use_count() > 1 ||
        spare.tensor.weak_use_count() > 1 || spare.storage.use_count() > 2 ||
        storage->data_ptr().get_context()) [[unlikely]] {
      return false;
    }
    forget_history(impl);
    return true;
  }

  void give_back_all_but(size_t count) { taken_ = count; }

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

  static void forget_history(c10::TensorImpl& impl) {
    if (impl.autograd_meta()) [[unlikely]]
      impl.set_autograd_meta(nullptr);
    // A factory swaps a result whose counter is shared for a new tensor, unknown to the tracer.
    if (impl.version_counter().enabled()) impl.set_version_counter(c10::VariableVersion::DISABLED);
  }

  const std::unique_ptr<Spare[]> spares_{new Spare[kMost]};
  size_t taken_ = 0;
  c10::SmallVector<at::Tensor, kMostShells> shells_[2];  // Compressed, then COO.
};

}  // namespace unimem
