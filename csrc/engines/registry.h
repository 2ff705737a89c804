// The kinds of GPU engine. Each has a folder here, which defines its GpuKind.
#pragma once

#include <vector>

#include "engines/engine.h"

namespace unimem {

// Its functions throw errors that say what is missing, in the driver's words.
struct GpuKind {
  c10::DeviceType type;
  // Asks the driver about a GPU, and starts no context on it.
  EngineFacts (*survey)(c10::DeviceIndex index);
  // Once for each GPU.
  Engine* (*open)(c10::DeviceIndex index);
};

c10::ArrayRef<const GpuKind*> gpu_kinds();

// The first is null, and the second throws, if there is no such engine.
const GpuKind* find_gpu_kind(c10::DeviceType type);
const GpuKind& gpu_kind(c10::DeviceType type);

// The kinds of GPU that this torch has kernels for. It starts no driver.
std::vector<c10::DeviceType> built_gpus();

}  // namespace unimem
