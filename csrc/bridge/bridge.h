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

// Some kernels call other ops, which autocast would cast. While this lives, the autocast of the
// kernel's kind of device is on exactly if ours is, so those inner calls behave as they would
// there.
class NativeAutocast {
 public:
  explicit NativeAutocast(c10::DeviceType type = c10::kCPU) : type_(type) {
    if (c10::impl::tls_local_dispatch_key_set().excluded_.has_all(c10::autocast_dispatch_keyset))
        [[likely]]
      return;
    outer_ = state_of(type);
    State inner = state_of(c10::kPrivateUse1);
    inner.cache = false;  // Its keys would be aliases, which are never seen again.
    apply(inner);
  }
  NativeAutocast(const NativeAutocast&) = delete;
  NativeAutocast& operator=(const NativeAutocast&) = delete;
  ~NativeAutocast() {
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

  void apply(const State& state) const {
    at::autocast::set_autocast_enabled(type_, state.enabled);
    at::autocast::set_autocast_dtype(type_, state.dtype);
    at::autocast::set_autocast_cache_enabled(state.cache);
  }

  const c10::DeviceType type_;
  std::optional<State> outer_;
};

}  // namespace unimem
