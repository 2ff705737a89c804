// The one kernel behind almost every op: lend the operands, run torch's kernel, adopt the results.
#pragma once

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>

namespace unimem {

void bridge(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// For ops whose results describe a tensor, and live on the CPU for every device.
void bridge_to_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack);

// For ops that exist to copy between devices, and so take operands on any.
void bridge_copy(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack);

// For item(). The host reads the value itself, unless that is in a GPU's own memory.
void bridge_read_scalar(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack);

// Some CPU kernels call other ops, which autocast would cast. While this lives, the CPU's autocast
// is on exactly if the device's is, so those inner calls behave as they would for CPU tensors.
class HostAutocast {
 public:
  HostAutocast() {
    constexpr c10::DispatchKeySet both(
        {c10::DispatchKey::AutocastCPU, c10::DispatchKey::AutocastPrivateUse1});
    if (c10::impl::tls_local_dispatch_key_set().excluded_.has_all(both)) [[likely]]
      return;
    outer_ = state_of(c10::kCPU);
    State inner = state_of(c10::kPrivateUse1);
    inner.cache = false;  // Its keys would be aliases, which are never seen again.
    apply(inner);
  }
  HostAutocast(const HostAutocast&) = delete;
  HostAutocast& operator=(const HostAutocast&) = delete;
  ~HostAutocast() {
    if (outer_) [[unlikely]]
      apply(*outer_);
  }

 private:
  struct State {
    bool enabled;
    at::ScalarType dtype;
    bool cache;
  };

  static State state_of(c10::DeviceType type) {
    return {at::autocast::is_autocast_enabled(type), at::autocast::get_autocast_dtype(type),
            at::autocast::is_autocast_cache_enabled()};
  }

  static void apply(const State& state) {
    at::autocast::set_autocast_enabled(c10::kCPU, state.enabled);
    at::autocast::set_autocast_dtype(c10::kCPU, state.dtype);
    at::autocast::set_autocast_cache_enabled(state.cache);
  }

  std::optional<State> outer_;
};

}  // namespace unimem
