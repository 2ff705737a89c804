#include "move/retag.h"

#include <ATen/Context.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_to_copy.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "base/audit.h"
#include "base/scoped.h"
#include "base/torch_internals.h"
#include "engines/engine.h"
#include "native/move.h"
#include "ordering/queue.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

using c10::DispatchKey;

constexpr uint64_t kForwardLevel = 0;  // Forward AD has only the one.

bool autograd_is_on() {
  return !c10::impl::tls_is_dispatch_key_excluded(DispatchKey::AutogradFunctionality);
}

bool needs_gradient(const at::Tensor& source) {
  return source.requires_grad() && c10::GradMode::is_enabled() && !source.is_inference() &&
         autograd_is_on();
}

at::Tensor tangent_of(const at::Tensor& source) {
  if (!source.unsafeGetTensorImpl()->autograd_meta() || !autograd_is_on()) return {};
  return source._fw_grad(kForwardLevel);
}

bool has_bytes_to_share(const at::Tensor& tensor) {
  return has_plain_bytes(tensor) && !tensor._is_zerotensor();
}

void say_it_is_pinned(const c10::Storage& storage) {
  const Ownership lock;
  if (Holder* holder = holder_of(lock, *storage.unsafeGetStorageImpl()))
    holder->says_it_is_pinned = true;
}

void record_move(const at::Tensor& source, const at::Tensor& result) {
  if (needs_gradient(source)) internals::record_as_copy(source, result);
  if (const at::Tensor tangent = tangent_of(source); tangent.defined()) {
    result._set_fw_grad(tangent.to(result.device()), kForwardLevel, /*is_inplace_op=*/false);
  }
}

const char* reason_not_to_retag(const at::Tensor& dense) {
  if (dense.is_conj() || dense.is_neg()) return "lazy conjugation or negation is resolved";
  if (!dense.is_non_overlapping_and_dense()) return "elements repeat or have gaps";
  return internals::has_names(dense) ? "named dimensions" : nullptr;
}

// A copy is a new tensor at the start of a storage that holds it and nothing else.
at::Tensor as_a_copy_of(const at::Tensor& source, c10::Storage bytes, c10::DispatchKey backend,
                        at::MemoryFormat format) {
  auto result = at::detail::make_tensor<c10::TensorImpl>(
      std::move(bytes), c10::DispatchKeySet(backend), source.dtype());
  c10::TensorImpl& impl = *result.unsafeGetTensorImpl();
  impl.set_sizes_and_strides(source.sizes(), source.strides());
  if (format != at::MemoryFormat::Preserve) impl.empty_tensor_restride(format);
  // torch's copy counts its own write where the source has no autograd key to hide that.
  if (source.is_inference() && !result.is_inference()) impl.bump_version();
  return result;
}

LazyMove lazy_dense_move(const at::Tensor& source, c10::Device device, at::MemoryFormat format) {
  if (const char* reason = reason_not_to_retag(source)) return {{}, reason};
  const size_t item = source.itemsize(), nbytes = source.numel() * item;
  LazyCopy bytes =
      lazy_copy(storage_of(source), nbytes ? source.storage_offset() * item : 0, nbytes, device);
  if (bytes.refusal) return {{}, bytes.refusal};
  const DispatchKey backend = device.is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1;
  return {as_a_copy_of(source, std::move(bytes.storage), backend, format)};
}

at::Tensor move_part(const at::Tensor& part, c10::Device device) {
  const LazyMove moved = lazy_dense_move(part, device, at::MemoryFormat::Preserve);
  if (!moved.refusal) return moved.result;
  const Scoped why(audit::copy_reason, moved.refusal);
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  return at::_to_copy(part, part.options().device(device));
}

LazyMove lazy_structured_move(const at::Tensor& source, c10::Device device) {
  if (source.is_inference() != c10::InferenceMode::is_enabled()) {
    return {{}, "sparse, quantized or nested tensor enters or leaves inference mode"};
  }
  at::Tensor result;
  if (is_coo_or_compressed(source)) {
    const auto of_part = [&](const at::Tensor& part) { return move_part(part, device); };
    result = sparse_alias_on(source, device, of_part, /*shell=*/{});
  } else {
    if (!covers_storage(source)) return {{}, "view of a quantized or nested tensor"};
    const c10::Storage& bytes = source.storage();
    const LazyCopy lazy = lazy_copy(bytes, /*offset=*/0, bytes.nbytes(), device);
    if (lazy.refusal) return {{}, lazy.refusal};
    result = alias_on(source, device, [&](const c10::Storage&) { return lazy.storage; });
  }
  give_own_version(result);
  return {std::move(result)};
}

}  // namespace

bool is_being_traced() {
  using c10::impl::TorchDispatchModeKey;
  using c10::impl::TorchDispatchModeTLS;
  constexpr c10::DispatchKeySet transforms({DispatchKey::FuncTorchDynamicLayerFrontMode,
                                            DispatchKey::FuncTorchDynamicLayerBackMode,
                                            DispatchKey::Functionalize, DispatchKey::PreDispatch});
  const c10::DispatchKeySet included = c10::impl::tls_local_dispatch_key_set().included_;
  if (included.has_any(transforms)) return true;
  // Modes that only observe, such as FlopCounterMode, are none of these three.
  return included.has(DispatchKey::Python) &&
         (TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FAKE) ||
          TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::PROXY) ||
          TorchDispatchModeTLS::get_mode(TorchDispatchModeKey::FUNCTIONAL));
}

bool can_retag(const at::Tensor& tensor) {
  if (!has_bytes_to_share(tensor) || is_being_traced()) return false;
  const at::Tensor tangent = tangent_of(tensor);
  return !tangent.defined() || has_bytes_to_share(tangent);
}

bool records_gradient(const at::Tensor& tensor) {
  return needs_gradient(tensor) || tangent_of(tensor).defined();
}

at::Tensor sharing_move(const at::Tensor& source, c10::Device device, bool non_blocking) {
  at::Tensor result = shared_alias(source, device);
  if (device.is_cpu() && !non_blocking) queue::synchronize();
  return result;
}

LazyMove lazy_move(const at::Tensor& source, c10::Device device, bool non_blocking,
                   at::MemoryFormat format) {
  LazyMove moved = is_dense(source) ? lazy_dense_move(source, device, format)
                                    : lazy_structured_move(source, device);
  if (moved.refusal) return moved;
  if (device.is_cpu() && !non_blocking) queue::synchronize();
  if (device.is_cpu() && non_blocking && is_dense(source)) say_it_is_pinned(moved.result.storage());
  record_move(source, moved.result);
  return moved;
}

LazyMove native_move(const at::Tensor& source, Engine& engine, at::MemoryFormat format,
                     bool may_have_offset) {
  if (!is_dense(source)) return {{}, "sparse, quantized or nested tensor"};
  if (const char* reason = reason_not_to_retag(source)) return {{}, reason};
  if (!engine.supports(source.scalar_type())) return {{}, "the GPU lacks the dtype"};
  const size_t item = source.itemsize();
  native::Moved bytes = native::move(engine, storage_of(source), source.storage_offset() * item,
                                     source.nbytes(), may_have_offset);
  if (bytes.refusal) return {{}, bytes.refusal};
  const at::Tensor result = as_a_copy_of(source, std::move(bytes.storage), engine.key(), format);
  shift_offset(result, static_cast<int64_t>(bytes.lead));
  record_move(source, result);
  return {result};
}

at::Tensor copy_from_file(const at::Tensor& source, Engine& engine, at::MemoryFormat format) {
  if (reason_not_to_retag(source) || !engine.supports(source.scalar_type()) ||
      is_half_resized(source))
    return {};
  const at::Tensor result = as_a_copy_of(
      source, native::copy_from_file(engine, byte_range_of(source)), engine.key(), format);
  record_move(source, result);
  return result;
}

at::Tensor view_to_read(const at::Tensor& source) {
  at::Tensor view = shared_alias(source, c10::kCPU, Tie::Reads);
  queue::synchronize();
  record_move(source, view);
  // matmul chooses between mm and bmm by requires_grad, even with gradients off.
  if (!c10::GradMode::is_enabled()) mirror_requires_grad(source, view);
  return view;
}

}  // namespace unimem
