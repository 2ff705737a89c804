#include "move/retag.h"

#include <ATen/Context.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "base/torch_internals.h"
#include "engines/queue.h"
#include "move/view_replay.h"
#include "move/wrappers.h"
#include "storage/copy_on_write.h"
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
  return has_plain_bytes(tensor) ? !tensor._is_zerotensor() : is_jagged(tensor);
}

Promise promise_of(const at::Tensor& source, bool non_blocking) {
  if (!non_blocking) return Promise::None;
  // Not is_pinned(), which holds for any bytes that an engine has registered.
  const bool pinned =
      queue::chosen_engine() && source.has_storage() &&
      source.storage().allocator() == at::globalContext().getPinnedMemoryAllocator(kUnimem);
  return pinned ? Promise::NoReadsOrWrites : Promise::NoReads;
}

at::Tensor any_alias(const at::Tensor& source, c10::Device device) {
  if (!is_jagged(source)) return shared_alias(source, device);
  at::Tensor alias = move_jagged_parts(source, device);
  if (!alias.is_inference() && !source.is_inference()) {
    internals::share_version_counter(source, alias);
  }
  return alias;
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

at::Tensor retag(const at::Tensor& source, c10::Device device, bool non_blocking) {
  if (device.is_cpu() && !non_blocking) queue::fence();
  at::Tensor result = any_alias(source, device);
  if (!is_jagged(source)) {
    const Promise promise = promise_of(source, non_blocking);
    for_each_part(result, [&](const at::Tensor& part) { set_promise(part.storage(), promise); });
  }
  const bool backward = needs_gradient(source);
  const at::Tensor tangent = tangent_of(source);
  // Anything else only shares the version counter, as after detach().
  if (backward || tangent.defined()) result = as_moved_view(source, result);
  if (backward) internals::record_as_copy(source, result);
  if (tangent.defined()) {
    result._set_fw_grad(retag(tangent, device), kForwardLevel, /*is_inplace_op=*/false);
  }
  return result;
}

at::Tensor retag_as_cow(const at::Tensor& source, c10::Device device) {
  at::Tensor result =
      is_jagged(source)
          ? move_jagged_parts(source, device)
          : alias_on(source, device, [&](const auto& bytes) { return cow_copy(bytes, device); });
  give_own_version(result);
  if (needs_gradient(source)) internals::record_as_copy(source, result);
  if (const at::Tensor tangent = tangent_of(source); tangent.defined()) {
    result._set_fw_grad(tangent.to(device), kForwardLevel, /*is_inplace_op=*/false);
  }
  return result;
}

}  // namespace unimem
