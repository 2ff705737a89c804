#include "engines/torch_gpu.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include "base/compat.h"

namespace unimem {
namespace {

// Aliases are built by hand, which skips the lazy start that a factory would trigger.
c10::DeviceType started(c10::DeviceType type) {
  at::globalContext().lazyInitDevice(type);
  return type;
}

// Not c10::GetAllocator(), which not every device fills in.
c10::Allocator* allocator_of(c10::Device device) {
  const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set,
                                                  c10::default_excluded_set);
  return at::empty({0}, device).storage().allocator();
}

}  // namespace

std::vector<c10::DeviceType> built_gpus() {
  const auto empty = c10::Dispatcher::singleton().findSchemaOrThrow("aten::empty", "memory_format");
  std::vector<c10::DeviceType> gpus{c10::kCUDA, c10::kMPS, c10::kXPU};
  std::erase_if(gpus, [&](c10::DeviceType gpu) {
    return !empty.hasKernelForDispatchKey(c10::computeDispatchKey(at::kFloat, at::kStrided, gpu));
  });
  return gpus;
}

// XPU has no default stream, so there it is the one that is current now.
TorchGpuEngine::TorchGpuEngine(c10::DeviceType type)
    : guard_(started(type)),
      stream_(type == c10::kXPU ? guard_.getStream(guard_.getDevice())
                                : guard_.getDefaultStream(guard_.getDevice())),
      allocator_(allocator_of(stream_.device())) {}

void TorchGpuEngine::launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            torch::jit::Stack* stack) {
  c10::OptionalStreamGuard on_default_stream;
  if (guard_.getStream(stream_.device()) != stream_) on_default_stream.reset_stream(stream_);
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  op.redispatchBoxed(keys, stack);
}

std::optional<c10::Event> TorchGpuEngine::record(bool timed) {
  c10::Event event(device().type(), compat::event_flag<c10::EventFlag>(timed));
  event.record(stream_);
  return event;
}

}  // namespace unimem
