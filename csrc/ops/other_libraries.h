// Has each op of another library take the kernel that the engine's own device would.
//
// Note [A default kernel outranks a fallback]
// An op with a kernel for every device never reaches the bridge, which is our fallback, so its CUDA
// kernel would be passed over. Only a kernel of ours by name comes first. The dispatcher tells
// nobody of a new kernel, so Python calls route_ops() after each registration and each library that
// it loads. What those kernels of ours do is decided at each call.
#pragma once

#include <c10/core/DeviceType.h>

#include <string_view>

namespace unimem {

// `name` has the namespace and no overload. Left empty, it stands for all ops.
void route_ops(std::string_view name = {});

// The device whose rules of autocast hold: under redirect() the GPU that the program was written
// for, and otherwise the active engine's.
c10::DeviceType device_meant_by_autocast();

}  // namespace unimem
