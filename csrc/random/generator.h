// A unimem generator is a CPU generator and a GPU's under one device tag. It draws from the GPU's
// on a GPU engine, unless random="cpu", and its state is that of the one that draws.
#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include "base/scoped.h"

namespace unimem {

class Engine;

// On a GPU engine its stream is that of torch's default generator for the GPU. On the cpu engine it
// has one of its own, which differs from the CPU's under the same seed. With random="cpu" it is the
// CPU's.
const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// Gives a newly chosen engine the seed that the device got before the choice.
void pass_on_seed(Engine& engine);

// Null unless random numbers are drawn on a GPU.
Engine* drawing_engine();

// What a CPU kernel draws from in a unimem generator's place. If the GPU's stream is the one in
// use, that is a new generator, seeded from it.
at::Generator host_generator(const at::Generator& generator);
// The same for a kernel of `engine`.
at::Generator native_generator(Engine& engine, const at::Generator& generator);

// While one lives, this thread's CPU ops that are given no generator draw from the device's stream.
// It is for CPU code that runs on the device's behalf and cannot be passed a generator.
class DrawingScope {
 public:
  explicit DrawingScope(c10::Device device);

 private:
  const Scoped<c10::DeviceIndex> index_;
  const c10::impl::IncludeDispatchKeyGuard catching_;
};

void register_drawing();

}  // namespace unimem
