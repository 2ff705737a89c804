#include "engines/torch_gpu.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/StreamGuard.h>

namespace unimem {
namespace {

// Aliases are built by hand, which skips the lazy start that a factory would trigger.
c10::DeviceType started(c10::DeviceType type) {
  at::globalContext().lazyInitDevice(type);
  return type;
}

}  // namespace

// XPU has no default stream, so there it is the one that is current now.
TorchGpuEngine::TorchGpuEngine(c10::DeviceType type)
    : guard_(started(type)),
      stream_(type == c10::kXPU ? guard_.getStream(guard_.getDevice())
                                : guard_.getDefaultStream(guard_.getDevice())) {}

void TorchGpuEngine::launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            torch::jit::Stack* stack) {
  const c10::StreamGuard on_default_stream(stream_);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(keys, stack);
}

}  // namespace unimem
