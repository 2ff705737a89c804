// A unimem generator is a CPU generator under another device tag, so it draws the CPU's numbers.
#pragma once

#include <ATen/core/Generator.h>

namespace unimem {

// Shares its stream with torch's default CPU generator.
const at::Generator& default_generator(c10::DeviceIndex index);
at::Generator new_generator(c10::DeviceIndex index);

// The CPU generator inside a unimem one.
at::Generator host_generator(const at::Generator& generator);

}  // namespace unimem
