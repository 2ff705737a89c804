#include "engines/registry.h"

#include <ATen/core/dispatch/Dispatcher.h>

namespace unimem {

extern const GpuKind kCudaKind, kMpsKind, kXpuKind;
constexpr const GpuKind* kGpuKinds[] = {&kCudaKind, &kMpsKind, &kXpuKind};

const GpuKind& gpu_kind(c10::DeviceType type) {
  for (const GpuKind* kind : kGpuKinds) {
    if (kind->type == type) return *kind;
  }
  TORCH_CHECK_VALUE(false, "There is no ", type, " engine.");
}

std::vector<c10::DeviceType> built_gpus() {
  const auto empty = c10::Dispatcher::singleton().findSchemaOrThrow("aten::empty", "memory_format");
  std::vector<c10::DeviceType> gpus;
  for (const GpuKind* kind : kGpuKinds) {
    const c10::DispatchKey key = c10::computeDispatchKey(at::kFloat, at::kStrided, kind->type);
    if (empty.hasKernelForDispatchKey(key)) gpus.push_back(kind->type);
  }
  return gpus;
}

}  // namespace unimem
