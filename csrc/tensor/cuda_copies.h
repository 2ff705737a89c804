// Our part in every copy_ that has a CUDA tensor on either side.
#pragma once

#include "engines/engine.h"

namespace unimem {

// Call it before the engine's first launch.
void take_part_in_cuda_copies(Engine& engine);

}  // namespace unimem
