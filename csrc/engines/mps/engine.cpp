// Apple's GPUs, through torch's MPS kernels. An MPS storage's data pointer is an id<MTLBuffer>.
#include <ATen/Context.h>

#ifdef __APPLE__
#include <ATen/mps/MPSDevice.h>
#endif

#include <mutex>

#include "base/torch_internals.h"
#include "engines/mps/mapper.h"
#include "engines/registry.h"
#include "engines/torch_gpu.h"

namespace unimem {
namespace {

void* torchs_metal_device() {
#ifdef __APPLE__
  return at::mps::MPSDevice::getInstance()->device();
#else
  return nullptr;
#endif
}

EngineFacts mps_facts(const drivers::Metal& gpu) {
  return {gpu.has_unified_memory(), gpu.has_unified_memory(), true, "", gpu.working_set()};
}

class MpsEngine final : public TorchGpuEngine {
 public:
  MpsEngine() : TorchGpuEngine({c10::kMPS, 0}), mapper_(drivers::Metal(torchs_metal_device())) {}

  EngineFacts facts() const override { return mps_facts(mapper_.driver()); }
  Mapper& mapper() override { return mapper_; }

  bool supports(c10::ScalarType dtype) const override {
    if (dtype == at::kDouble || dtype == at::kComplexDouble) return false;
    if (c10::isFloat8Type(dtype)) return is_listed(dtype);
    return c10::isIntegralType(dtype, /*includeBool=*/true) || c10::isComplexType(dtype) ||
           dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
  }

  bool keeps_results() const override { return true; }
  // Results are in shared storage from torch 2.12, and in private storage before.
  void* host_address(const c10::Storage& storage) const override {
    return mapper_.driver().shared_contents(const_cast<void*>(storage.data()));
  }

  void launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
              torch::jit::Stack* stack) override {
    const std::lock_guard lock(mutex_);
    TorchGpuEngine::launch(op, keys, stack);
  }
  void synchronize() override { synchronize_device(); }
  void synchronize_device() override {
    const std::lock_guard lock(mutex_);
    TorchGpuEngine::synchronize_device();
  }
  bool hides_errors() const override { return true; }
  std::optional<c10::Event> record(bool timed) override {
    const std::lock_guard lock(mutex_);
    return TorchGpuEngine::record(timed);
  }
  bool idle() override {
    const std::lock_guard lock(mutex_);
    return internals::kCanQueryMpsStream ? TorchGpuEngine::idle() : Engine::idle();
  }

 private:
  bool is_listed(c10::ScalarType dtype) const {
    if (!internals::kMpsListsItsDtypes) return false;
    bool found = false;
    c10::impl::VirtualGuardImpl(c10::kMPS).getDeviceCapability(device()).forEachSupportedScalarType(
        [&](c10::ScalarType listed) { found |= listed == dtype; });
    return found;
  }

  MpsMapper mapper_;
  // torch's synchronize commits the command buffer outside the stream's serial queue.
  std::recursive_mutex mutex_;
};

}  // namespace

extern const GpuKind kMpsKind{
    c10::kMPS, [](c10::DeviceIndex) { return mps_facts(drivers::Metal(torchs_metal_device())); },
    [](c10::DeviceIndex) -> Engine* { return new MpsEngine(); }};

}  // namespace unimem
