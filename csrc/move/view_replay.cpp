#include "move/view_replay.h"

#include <ATen/EmptyTensor.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_reshape_alias_ops.h>
#include <ATen/ops/alias_ops.h>
#include <ATen/ops/as_strided_ops.h>
#include <ATen/ops/diagonal_ops.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/expand_ops.h>
#include <ATen/ops/permute_ops.h>
#include <ATen/ops/select_ops.h>
#include <ATen/ops/slice_ops.h>
#include <ATen/ops/split_ops.h>
#include <ATen/ops/split_with_sizes_ops.h>
#include <ATen/ops/squeeze_ops.h>
#include <ATen/ops/t_ops.h>
#include <ATen/ops/transpose_ops.h>
#include <ATen/ops/unbind_ops.h>
#include <ATen/ops/unfold_ops.h>
#include <ATen/ops/unsqueeze_ops.h>
#include <ATen/ops/view_ops.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/variable.h>

#include "base/library.h"
#include "base/locks.h"
#include "base/torch_internals.h"
#include "move/in_backward.h"
#include "move/retag.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

namespace autograd = torch::autograd;
using autograd::ViewFunc;
using autograd::ViewInfo;
using internals::base_of;
using internals::replay_of;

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

ViewInfo* view_info_of(const at::TensorBase& tensor) {
  const auto* meta = internals::view_meta_of(tensor);
  if (!meta || !meta->has_bw_view() || !meta->get_backward_view().has_view_fn()) return nullptr;
  return &const_cast<ViewInfo&>(meta->get_backward_view());
}

void view_with_a_function(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  op.callBoxedForDispatchKey(c10::DispatchKey::Autograd, *stack);
  ViewInfo* info = view_info_of(stack->back().toTensor());
  if (!info || !is_plain_strided(base_of(*info)) || base_of(*info).storage_offset() == 0) return;
  replay_of(*info) =
      std::make_unique<AtOffset>(base_of(*info).storage_offset(), std::move(replay_of(*info)));
}

at::Tensor moved_again(const at::Tensor& tensor, c10::Device device) {
  return has_plain_bytes(tensor) ? retag(tensor, device) : tensor.to(device);
}

// The move alone.
class RetagView final : public ViewFunc {
 public:
  explicit RetagView(c10::Device device) : device_(device) {}

  at::Tensor operator()(const at::Tensor& base) const override {
    return moved_again(base, device_);
  }

  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>>,
                                          std::optional<std::vector<at::Tensor>>) const override {
    return std::make_unique<RetagView>(device_);
  }

 private:
  c10::Device device_;
};

struct Geometry {
  explicit Geometry(const at::TensorBase& tensor)
      : sizes(tensor.sizes()), strides(tensor.strides()), offset(tensor.storage_offset()) {}

  at::Tensor view_of(const at::Tensor& tensor) const {
    const bool same = tensor.sym_sizes() == c10::fromIntArrayRefSlow(sizes) &&
                      tensor.sym_strides() == c10::fromIntArrayRefSlow(strides) &&
                      tensor.sym_storage_offset() == offset;
    return same ? tensor : tensor.as_strided(sizes, strides, offset);
  }

  at::DimVector sizes, strides;
  int64_t offset;
};

// Each moved view of one base holds this once.
struct Family {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> base;
  uint32_t version;  // After a write, autograd's nodes hold it too.
};

auto& families = *new ska::flat_hash_map<const void*, std::weak_ptr<Family>>();  // Lock::Families

std::shared_ptr<Family> family_of(const at::Tensor& base) {
  static size_t prune_at = 0;
  const std::lock_guard lock(mutex_for(Lock::Families));
  if (families.size() >= prune_at) {
    for (auto entry = families.begin(); entry != families.end();) {
      entry = entry->second.expired() ? families.erase(entry) : std::next(entry);
    }
    prune_at = 2 * families.size() + 16;
  }
  std::weak_ptr<Family>& known = families[base.unsafeGetTensorImpl()];
  if (auto family = known.lock()) return family;
  auto family = std::make_shared<Family>(Family{decltype(Family::base)(base.getIntrusivePtr()),
                                                static_cast<uint32_t>(base._version())});
  known = family;
  return family;
}

// See Note [A moved view is replayed in one step].
struct MovedView final : ViewFunc {
  MovedView(const at::Tensor& base, const at::Tensor& view)
      : family(family_of(base)), of_base(base), of_view(view), device(view.device()) {}

  at::Tensor operator()(const at::Tensor& base) const override {
    if (of_base.offset != 0 && is_in_backward() && base.sym_storage_offset() == 0) {
      relocate(base, of_base.offset);
    }
    if (chain) return of_view.view_of((*chain)(of_base.view_of(base)));
    return moved_again(of_view.view_of(base), device);
  }

  std::unique_ptr<ViewFunc> clone_and_set(std::optional<std::vector<c10::SymInt>>,
                                          std::optional<std::vector<at::Tensor>>) const override {
    return std::make_unique<MovedView>(*this);
  }

  void become_the_replay_of(ViewInfo& info) const {
    internals::reverse_replay_of(info) = [of_base = of_base,
                                          home = base_of(info).device()](const at::Tensor& view) {
      return moved_again(of_base.view_of(view), home);
    };
    replay_of(info) = std::make_unique<MovedView>(*this);
  }

  std::shared_ptr<Family> family;
  Geometry of_base, of_view;
  c10::Device device;
  std::shared_ptr<const ViewFunc> chain;  // torch's, if a step of it changes the dtype or a flag.
  bool is_result = true;
};

MovedView* moved_view_of(const at::Tensor& tensor) {
  const ViewInfo* info = view_info_of(tensor);
  return info ? dynamic_cast<MovedView*>(replay_of(*info).get()) : nullptr;
}

void replay_like(const MovedView& parent, const at::Tensor& view) {
  ViewInfo* info = view_info_of(view);
  if (!info) return;
  MovedView replay = parent;
  replay.of_view = Geometry(view);
  replay.is_result = false;
  replay.become_the_replay_of(*info);
}

void replay_like(const MovedView& parent, const std::vector<at::Tensor>& views) {
  for (const at::Tensor& view : views) replay_like(parent, view);
}

template <typename Op, typename Signature = typename Op::schema>
struct ViewOp;

template <typename Op, typename Result, typename... Parameters>
struct ViewOp<Op, Result(const at::Tensor&, Parameters...)> {
  static Result call(c10::DispatchKeySet keys, const at::Tensor& self, Parameters... arguments) {
    // torch's own autograd kernel is still there under this key.
    constexpr c10::DispatchKeySet stock(c10::DispatchKey::AutogradOther);
    Result result = Op::redispatch((keys & c10::after_autograd_keyset) | stock, self, arguments...);
    if (const MovedView* parent = moved_view_of(self)) replay_like(*parent, result);
    return result;
  }
};

template <typename... Ops>
void register_view_ops(torch::Library& kernels) {
  (kernels.impl(c10::toString(c10::OperatorName(Ops::name, Ops::overload_name)).c_str(),
                TORCH_FN(ViewOp<Ops>::call)),
   ...);
}

}  // namespace

at::Tensor as_moved_view(const at::Tensor& source, const at::Tensor& alias) {
  using autograd::CreationMeta;
  const bool strided = is_plain_strided(source);
  // Autograd can rebase only dense views. Marking the others makes an in-place op an error.
  const CreationMeta creation = !c10::GradMode::is_enabled() ? CreationMeta::NO_GRAD_MODE
                                : strided                    ? CreationMeta::DEFAULT
                                                             : CreationMeta::MULTI_OUTPUT_NODE;
  at::Tensor view = autograd::as_view(
      source, alias, /*is_bw_differentiable=*/true, /*is_fw_differentiable=*/true,
      std::make_unique<RetagView>(alias.device()), RetagView(source.device()), creation);
  ViewInfo* info = view_info_of(view);
  if (!strided || !info || !is_plain_strided(base_of(*info))) return view;
  MovedView replay(base_of(*info), view);
  const MovedView* parent = moved_view_of(source);
  if (parent ? parent->chain != nullptr : view_info_of(source) != nullptr) {
    replay.chain = std::move(replay_of(*info));
  }
  replay.become_the_replay_of(*info);
  return view;
}

bool is_moved_view(const at::Tensor& tensor) {
  return moved_view_of(tensor);
}

bool is_result_of_a_move(const at::Tensor& tensor) {
  if (const MovedView* view = moved_view_of(tensor)) return view->is_result;
  const ViewInfo* info = view_info_of(tensor);
  return info && dynamic_cast<const RetagView*>(replay_of(*info).get());
}

void replay_in_its_new_shape(const at::Tensor& view) {
  moved_view_of(view)->of_view = Geometry(view);
}

size_t moved_views_of(const at::TensorBase& base) {
  const std::lock_guard lock(mutex_for(Lock::Families));
  const auto found = families.find(base.unsafeGetTensorImpl());
  const auto family = found == families.end() ? nullptr : found->second.lock();
  return family && family->version == base._version() ? family.use_count() - 1 : 0;
}

void register_view_replays() {
  auto& ours = kernels_for("aten", c10::DispatchKey::AutogradPrivateUse1);
  for (const char* name : {"view_as_real", "view_as_complex", "_conj", "_neg_view"}) {
    ours.impl(name, torch::CppFunction::makeFromBoxedFunction<&view_with_a_function>());
  }
  namespace ops = at::_ops;
  for (auto* kernels : {&ours, &kernels_for("aten", c10::DispatchKey::AutogradCPU)}) {
    register_view_ops<ops::_reshape_alias, ops::alias, ops::diagonal, ops::squeeze_dims,
                      ops::unfold, ops::as_strided, ops::expand, ops::permute, ops::select_int,
                      ops::slice_Tensor, ops::split_Tensor, ops::split_with_sizes, ops::squeeze,
                      ops::squeeze_dim, ops::t, ops::transpose_int, ops::unbind_int, ops::unsqueeze,
                      ops::view>(*kernels);
  }
}

}  // namespace unimem
