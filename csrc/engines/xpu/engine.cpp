// Intel GPUs.
#include <ATen/Context.h>

#include "engines/native_results.h"
#include "engines/torch_gpu.h"
#include "engines/xpu/mapper.h"

namespace unimem {
namespace {

class XpuEngine final : public TorchGpuEngine {
 public:
  XpuEngine()
      : TorchGpuEngine(c10::kXPU), mapper_(drivers::LevelZero(drivers::torch_xpu_context())) {
    lend_pool_to(*allocator());
  }

  EngineFacts facts() const override {
    const auto& gpu = mapper_.facts();
    return {gpu.integrated, gpu.integrated, gpu.can_map, std::to_string(gpu.driver_version)};
  }
  Mapper& mapper() override { return mapper_; }
  size_t alignment() const override { return 16; }  // Its vector loads want that, as CUDA's do.

 private:
  XpuMapper mapper_;
};

}  // namespace

Engine& open_xpu_engine() {
  TORCH_CHECK(at::hasXPU(), "torch finds no XPU device");
  static auto* const engine = new XpuEngine();
  return *engine;
}

}  // namespace unimem
