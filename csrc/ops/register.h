// Each file's part in registering the backend's kernels. Registrations last until exit.
#pragma once

#include <torch/library.h>

namespace unimem {

// A library for kernels of one namespace under one key. "_" is for fallbacks.
torch::Library& kernels_for(const std::string& name_space, c10::DispatchKey key);

// While one lives, torch's warning that a kernel is replaced is dropped.
class ReplacingKernels final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  const c10::WarningUtils::WarningHandlerGuard guard_{this};
};

void register_moves();
void register_collectives();
void register_factories_and_views();
void register_jagged_moves();
void register_lazy_clone();
void register_routes();
void register_view_replays();
void register_hot_ops();

// Calls all of the above, and puts the bridge behind every other op.
void register_ops();

}  // namespace unimem
