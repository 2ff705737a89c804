// For redirect(): has torch parse "cuda", "mps" and "xpu" as unimem. Devices that are made from a
// type, as the engines' are, stay what they are. See Note [Some calls are rebound].
#include <c10/core/Device.h>

#include "base/torch_internals.h"
#include "engines/native_results.h"
#include "engines/registry.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

bool (*caller_means_the_gpu)() = nullptr;

c10::Device* parse_device(c10::Device* place, const std::string& text) {
  const c10::Device device(text);
  const bool ours =
      find_gpu_kind(device.type()) && !means_the_stock_gpu() && !caller_means_the_gpu();
  return new (place) c10::Device(ours ? kUnimem : device.type(), device.index());
}

}  // namespace

bool redirect_device_names(bool (*means_the_gpu)()) {
  caller_means_the_gpu = means_the_gpu;
  return internals::rebind_device_parser(&parse_device);
}

}  // namespace unimem
