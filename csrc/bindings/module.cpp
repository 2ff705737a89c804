#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "engines/generator.h"
#include "flags.h"
#include "memory/allocators.h"
#include "memory/audit.h"
#include "memory/devices.h"
#include "memory/shared_bytes.h"
#include "ops/overlap.h"
#include "ops/register.h"
#include "ops/writes.h"
#include "runtime/runtime.h"

namespace py = pybind11;

namespace unimem {
namespace {

// Leaked, like every Python object that C++ may call during shutdown.
py::handle copy_listener, shared_write_listener;

void call_copy_listener(std::string_view reason, size_t nbytes, bool stoppable) {
  const py::gil_scoped_acquire gil;
  copy_listener(reason, nbytes, stoppable);
}

void call_shared_write_listener(const std::string& op) {
  const py::gil_scoped_acquire gil;
  shared_write_listener(op);
}

// Turns torch's C++ errors into their Python types, without a C++ stack trace.
template <typename Function>
auto checked(Function&& function) {
  return torch::wrap_pybind_function(std::forward<Function>(function));
}

void bind_flags(py::module_& module) {
  py::enum_<Transfer>(module, "Transfer")
      .value("share", Transfer::Share)
      .value("cow", Transfer::Cow)
      .value("copy", Transfer::Copy);
  module.def("set_transfer", [](Transfer value) { flags::transfer = value; });
  module.def("set_strict_devices", [](bool value) { flags::strict_devices = value; });
}

void bind_sharing(py::module_& module) {
  py::class_<ByteLayout>(module, "ByteLayout")
      .def_readonly("address", &ByteLayout::address)
      .def_readonly("itemsize", &ByteLayout::itemsize)
      .def_readonly("sizes", &ByteLayout::sizes)
      .def_readonly("strides", &ByteLayout::strides);
  module.def("byte_layouts", checked(byte_layouts));
  module.def("set_copy_listener", [](py::function call) { copy_listener = call.release(); });
  module.def("set_auditing",
             [](bool on) { audit::set_listener(on ? &call_copy_listener : nullptr); });
  module.def("retag_count", &audit::retag_count);
  module.def("set_shared_write_listener", [](py::function call) {
    shared_write_listener = call.release();
    set_shared_write_handler(&call_shared_write_listener);
  });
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
  unimem::bind_flags(module);
  unimem::bind_sharing(module);
  unimem::bind_runtime(module);
}
