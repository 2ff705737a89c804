// Each file's part in registering the backend's kernels.
#pragma once

#include "base/library.h"

namespace unimem {

void register_collectives();
void register_factories_and_views();
void register_lazy_clone();
void register_pinning();
void register_cpu_routes();

// Calls those and the lower folders' own, and puts the bridge behind every other op.
void register_ops();

}  // namespace unimem
