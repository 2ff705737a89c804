// Intel GPUs.
#include <ATen/Context.h>

#include "engines/registry.h"
#include "engines/torch_gpu.h"
#include "engines/xpu/mapper.h"

namespace unimem {
namespace {

EngineFacts xpu_facts(const drivers::LevelZero::Facts& gpu) {
  return {gpu.integrated, gpu.integrated, gpu.can_map, std::to_string(gpu.driver_version)};
}

class XpuEngine final : public TorchGpuEngine {
 public:
  explicit XpuEngine(c10::DeviceIndex index)
      : TorchGpuEngine({c10::kXPU, index}),
        mapper_(drivers::LevelZero(drivers::torch_xpu_context())) {}

  EngineFacts facts() const override { return xpu_facts(mapper_.facts()); }
  Mapper& mapper() override { return mapper_; }
  bool has_own_memory() const override {
    return prefers_own_memory_ || !mapper_.facts().integrated;
  }
  void prefer_own_memory() override { prefers_own_memory_ = true; }
  size_t alignment() const override { return 16; }  // Its vector loads want that, as CUDA's do.

  bool supports(c10::ScalarType dtype) const override {
    return mapper_.facts().float64 || (dtype != at::kDouble && dtype != at::kComplexDouble);
  }

 private:
  XpuMapper mapper_;
  std::atomic<bool> prefers_own_memory_{false};
};

}  // namespace

extern const GpuKind kXpuKind{
    c10::kXPU, [](c10::DeviceIndex) { return xpu_facts(drivers::LevelZero(nullptr).facts()); },
    [](c10::DeviceIndex index) -> Engine* { return new XpuEngine(index); }};

}  // namespace unimem
