// NVIDIA and AMD GPUs, both of which torch calls "cuda".
#include <ATen/Context.h>

#include "engines/cuda/mapper.h"
#include "engines/native_results.h"
#include "engines/torch_gpu.h"

namespace unimem {
namespace {

bool is_rocm() {
  return at::detail::getCUDAHooks().hasROCM();
}

class CudaEngine final : public TorchGpuEngine {
 public:
  CudaEngine()
      : TorchGpuEngine(c10::kCUDA),
        mapper_(is_rocm() ? drivers::open_hip(device().index())
                          : drivers::open_cuda(device().index())) {
    lend_pool_to(*allocator());
  }

  EngineFacts facts() const override {
    const auto& gpu = mapper_.facts();
    // On ROCm a discrete GPU reads pageable memory too, by migrating it.
    return {gpu.integrated, gpu.integrated || (gpu.coherent && !is_rocm()),
            gpu.coherent || gpu.can_register, std::to_string(gpu.driver_version)};
  }
  Mapper& mapper() override { return mapper_; }
  size_t alignment() const override { return 16; }  // cuDNN and attention fault on less.

 private:
  CudaMapper mapper_;
};

}  // namespace

Engine& open_cuda_engine() {
  TORCH_CHECK(at::hasCUDA(), "torch finds no CUDA or ROCm device");
  static auto* const engine = new CudaEngine();
  return *engine;
}

}  // namespace unimem
