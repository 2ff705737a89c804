// Our part in every copy_ that has a CUDA tensor on either side.
#pragma once

#include "engines/engine.h"

namespace unimem {

// Call it before the engine's first launch.
void take_part_in_cuda_copies(Engine& engine);

// For the start and the end of any graph's capture. Each replay will write the CPU tensors
// that it downloads into, so those count as exported.
void note_capture(c10::DeviceType gpu, bool starts);

}  // namespace unimem
