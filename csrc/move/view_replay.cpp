#include "move/view_replay.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <torch/csrc/autograd/variable.h>

#include "base/library.h"
#include "move/in_backward.h"
#include "tensor/layouts.h"

namespace unimem {
namespace {

using torch::autograd::ViewFunc;

bool is_plain_strided(const at::Tensor& tensor) {
  return is_dense(tensor) && !tensor.is_nested() && has_plain_bytes(tensor);
}

// In place, since autograd goes on to write the buffer through the view and then returns it.
void relocate(const at::Tensor& buffer, int64_t offset) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      is_plain_strided(buffer) && !buffer._fw_grad(/*level=*/0).defined(),
      "A batched, dual or subclass gradient cannot pass an in-place op on a moved tensor whose "
      "base has a storage offset. Use the op's out-of-place form, or move with copy=True.");
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const auto length = static_cast<int64_t>(
      at::detail::computeStorageNbytes(buffer.sizes(), buffer.strides(), /*itemsize=*/1, offset));
  const at::Tensor room = at::empty({length}, buffer.options());
  room.as_strided(buffer.sizes(), buffer.strides(), offset).copy_(buffer);
  buffer.unsafeGetTensorImpl()->set_storage_keep_dtype(room.storage());
  buffer.unsafeGetTensorImpl()->set_storage_offset(offset);
}

class AtOffset final : public ViewFunc {
 public:
  AtOffset(int64_t offset, std::unique_ptr<ViewFunc> chain)
      : offset_(offset), chain_(std::move(chain)) {}

  at::Tensor operator()(const at::Tensor& base) const override {
    if (is_in_backward() && base.sym_storage_offset() == 0) relocate(base, offset_);
    return (*chain_)(base);
  }

  std::vector<c10::SymInt> get_symints() const override { return chain_->get_symints(); }
  size_t num_symints() const override { return chain_->num_symints(); }
  std::vector<at::Tensor> get_tensors() const override { return chain_->get_tensors(); }
  size_t num_tensors() const override { return chain_->num_tensors(); }
  std::unique_ptr<ViewFunc> clone_and_set(
      std::optional<std::vector<c10::SymInt>> symints,
      std::optional<std::vector<at::Tensor>> tensors) const override {
    return std::make_unique<AtOffset>(
        offset_, chain_->clone_and_set(std::move(symints), std::move(tensors)));
  }

 private:
  const int64_t offset_;
  const std::unique_ptr<ViewFunc> chain_;
};

void view_with_a_function(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  replay_at_the_bases_offset(stack->back().toTensor());
}

}  // namespace

void replay_at_the_bases_offset(const at::Tensor& view) {
  const auto* meta = torch::autograd::impl::get_view_autograd_meta(view);
  if (!meta || !meta->has_bw_view() || !meta->get_backward_view().has_view_fn()) return;
  auto& info = const_cast<torch::autograd::ViewInfo&>(meta->get_backward_view());
  if (!is_plain_strided(info.base_) || info.base_.storage_offset() == 0) return;
  info.view_fn_ = std::make_unique<AtOffset>(info.base_.storage_offset(), std::move(info.view_fn_));
}

void register_view_replays() {
  auto& kernels = kernels_for("aten", c10::DispatchKey::AutogradPrivateUse1);
  for (const char* name : {"view_as_real", "view_as_complex", "_conj", "_neg_view"}) {
    kernels.impl(name, torch::CppFunction::makeFromBoxedFunction<&view_with_a_function>());
  }
}

}  // namespace unimem
