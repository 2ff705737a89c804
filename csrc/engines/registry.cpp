#include "engines/registry.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <array>

namespace unimem {

// In the order in which "auto" tries them.
#define UNIMEM_GPU_KINDS kMpsKind, kCudaKind, kXpuKind

extern const GpuKind UNIMEM_GPU_KINDS;
template <const GpuKind&... Kinds>
constexpr std::array kAddresses{&Kinds...};
constexpr auto& kGpuKinds = kAddresses<UNIMEM_GPU_KINDS>;

c10::ArrayRef<const GpuKind*> gpu_kinds() {
  return kGpuKinds;
}

const GpuKind* find_gpu_kind(c10::DeviceType type) {
  for (const GpuKind* kind : kGpuKinds) {
    if (kind->type == type) return kind;
  }
  return nullptr;
}

const GpuKind& gpu_kind(c10::DeviceType type) {
  const GpuKind* kind = find_gpu_kind(type);
  TORCH_CHECK_VALUE(kind, "There is no ", type, " engine.");
  return *kind;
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
