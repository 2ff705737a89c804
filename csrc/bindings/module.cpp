#include "base/flags.h"
#include "bindings/bindings.h"
#include "engines/generator.h"
#include "ops/register.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "runtime/runtime.h"

namespace unimem {
namespace {

void bind_flags(py::module_& module) {
  py::enum_<Transfer>(module, "Transfer")
      .value("share", Transfer::Share)
      .value("cow", Transfer::Cow)
      .value("copy", Transfer::Copy);
  py::enum_<Random>(module, "Random").value("cpu", Random::Cpu).value("engine", Random::Engine);
  py::enum_<PagePolicy>(module, "PagePolicy")
      .value("huge_first", PagePolicy::HugeFirst)
      .value("normal_only", PagePolicy::NormalOnly)
      .value("huge_only", PagePolicy::HugeOnly)
      .value("huge1g_only", PagePolicy::Huge1GOnly);
  module.def("set_pages", [](PagePolicy value) { flags::pages = value; });
  module.def("set_transfer", [](Transfer value) { flags::transfer = value; });
  module.def("set_random", [](Random value) { flags::random = value; });
  module.def("set_strict_devices", [](bool value) { flags::strict_devices = value; });
}

void bind_runtime(py::module_& module) {
  module.def("register_backend", checked([] {
               register_allocators();
               register_guard();
               register_hooks();
               register_ops();
               register_autocast();
               register_profiler();
             }));
  module.def("start_autograd_without_device_thread", checked(start_autograd_without_device_thread));
  module.def("device_count", checked(device_count));
  module.def("resolve_index", checked(resolve_index));
  module.def("default_generator",
             checked([](c10::DeviceIndex index) { return default_generator(index); }));
}

}  // namespace

}  // namespace unimem

PYBIND11_MODULE(_C, module) {
  // torch_unimem/build_check.py finds this text in the file, before loading it.
  module.doc() = "Built for torch==" UNIMEM_BUILT_FOR ";";
  unimem::bind_flags(module);
  unimem::bind_memory(module);
  unimem::bind_sharing(module);
  unimem::bind_engines(module);
  unimem::bind_runtime(module);
}
