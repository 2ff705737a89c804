// A unimem generator is a CPU generator and a GPU's under one device tag. It draws from the GPU's
// only with random="engine" on a GPU engine, and its state is that of the one that draws.
#pragma once

#include <ATen/core/Generator.h>

namespace unimem {

class Engine;

// Shares its streams with torch's default generators for the CPU and for the engine's device.
const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// Null unless random numbers are drawn on a GPU.
Engine* drawing_engine();

// What a CPU kernel draws from in a unimem generator's place. If the GPU's stream is the one in
// use, that is a new generator, seeded from it.
at::Generator host_generator(const at::Generator& generator);
// The same for a kernel of `engine`.
at::Generator native_generator(Engine& engine, const at::Generator& generator);

}  // namespace unimem
