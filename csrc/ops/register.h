// Each file's part in registering the backend's kernels. Registrations last until exit.
#pragma once

#include <torch/library.h>

namespace unimem {

// A library for kernels of one namespace under one key. "_" is for fallbacks.
torch::Library& kernels_for(const std::string& name_space, c10::DispatchKey key);

void register_moves();
void register_factories_and_views();
void register_jagged_moves();
void register_lazy_clone();
void register_routes();
void register_hot_ops();

// Calls all of the above, and puts the bridge behind every other op.
void register_ops();

}  // namespace unimem
