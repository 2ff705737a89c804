// NVIDIA and AMD GPUs, both of which torch calls "cuda".
#include <ATen/Context.h>

#include "engines/cuda/mapper.h"
#include "engines/registry.h"
#include "engines/torch_gpu.h"

namespace unimem {
namespace {

bool is_rocm() {
  return at::detail::getCUDAHooks().hasROCM();
}

std::unique_ptr<drivers::HostRegistration> open_driver(c10::DeviceIndex index) {
  return is_rocm() ? drivers::open_hip(index) : drivers::open_cuda(index);
}

EngineFacts cuda_facts(const drivers::HostRegistration::Facts& gpu) {
  return {gpu.integrated, gpu.integrated || gpu.coherent, gpu.coherent || gpu.can_register,
          std::to_string(gpu.driver_version)};
}

class CudaEngine final : public TorchGpuEngine {
 public:
  explicit CudaEngine(c10::DeviceIndex index)
      : TorchGpuEngine({c10::kCUDA, index}), mapper_(open_driver(index)) {}

  EngineFacts facts() const override { return cuda_facts(mapper_.facts()); }
  Mapper& mapper() override { return mapper_; }
  bool has_own_memory() const override {
    return prefers_own_memory_ || !mapper_.facts().integrated;
  }
  void prefer_own_memory() override { prefers_own_memory_ = true; }
  size_t alignment() const override { return 16; }  // cuDNN and attention fault on less.

  // HIP shows the host coarse-grained memory after a synchronization, which a query is not.
  bool idle() override { return TorchGpuEngine::idle() && (!is_rocm() || Engine::idle()); }

 private:
  CudaMapper mapper_;
  std::atomic<bool> prefers_own_memory_{false};
};

}  // namespace

extern const GpuKind kCudaKind{
    c10::kCUDA, [](c10::DeviceIndex index) { return cuda_facts(open_driver(index)->facts()); },
    [](c10::DeviceIndex index) -> Engine* { return new CudaEngine(index); }};

}  // namespace unimem
