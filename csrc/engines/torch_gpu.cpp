#include "engines/torch_gpu.h"

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <c10/core/StreamGuard.h>

#include "base/torch_internals.h"
#include "engines/native_results.h"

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

// XPU has no default stream, so there it is the one that is current now.
TorchGpuEngine::TorchGpuEngine(c10::Device device)
    : guard_(started(device.type())),
      stream_(device.is_xpu() ? guard_.getStream(device) : guard_.getDefaultStream(device)),
      allocator_(allocator_of(stream_.device())) {}

void TorchGpuEngine::launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                            torch::jit::Stack* stack) {
  // Another library's kernel casts, or does not, as its caller has set it up.
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(op.operator_name().name.starts_with("aten::")
                                                           ? c10::autocast_dispatch_keyset
                                                           : c10::DispatchKeySet());
  on_its_stream([&] { op.redispatchBoxed(keys, stack); });
}

std::optional<c10::Stream> TorchGpuEngine::second_stream() {
  std::call_once(has_second_stream_,
                 [&] { second_stream_ = guard_.getStreamFromGlobalPool(device()); });
  return second_stream_;
}

void TorchGpuEngine::on_its_stream(c10::function_ref<void()> call) {
  const bool captures = capturing_stream && NativeResults::current_engine();
  const c10::Stream wanted = captures ? *capturing_stream : stream_;
  c10::OptionalStreamGuard on_that_stream;
  if (guard_.getStream(guard_.getDevice()) != wanted) on_that_stream.reset_stream(wanted);
  call();
}

std::optional<c10::Event> TorchGpuEngine::record(bool timed) {
  c10::Event event(device().type(), internals::event_flag<c10::EventFlag>(timed));
  event.record(stream_);
  return event;
}

}  // namespace unimem
