// What the engines on torch's own GPU devices have in common.
#pragma once

#include <c10/core/impl/VirtualGuardImpl.h>

#include <mutex>

#include "engines/engine.h"

namespace unimem {

// Launches on the device's default stream, whichever device and stream the thread has set.
class TorchGpuEngine : public Engine {
 public:
  c10::Device device() const override { return stream_.device(); }
  c10::Allocator* allocator() const override { return allocator_; }
  bool has_own_routes() const override { return true; }
  void launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              torch::jit::Stack* stack) override;
  std::optional<c10::Stream> stream() const final { return stream_; }
  std::optional<c10::Stream> second_stream() final;
  void on_its_stream(c10::function_ref<void()> call) final;
  bool is_its_stream_current() const final { return guard_.getStream(device()) == stream_; }
  void synchronize() override { guard_.synchronizeStream(stream_); }
  void synchronize_device() override { guard_.synchronizeDevice(device().index()); }
  bool idle() override { return guard_.queryStream(stream_); }
  std::optional<c10::Event> record(bool timed) override;

 protected:
  // Starts torch's support for the device.
  explicit TorchGpuEngine(c10::Device device);

 private:
  const c10::impl::VirtualGuardImpl guard_;
  const c10::Stream stream_;
  c10::Allocator* const allocator_;
  std::once_flag has_second_stream_;
  std::optional<c10::Stream> second_stream_;
};

}  // namespace unimem
