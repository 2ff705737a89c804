#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include "engines/generator.h"
#include "engines/queue.h"
#include "flags.h"
#include "memory/adopted.h"
#include "memory/allocators.h"
#include "memory/audit.h"
#include "memory/devices.h"
#include "memory/pool.h"
#include "memory/shared_bytes.h"
#include "memory/system_memory.h"
#include "ops/offload.h"
#include "ops/overlap.h"
#include "ops/register.h"
#include "ops/user_loan.h"
#include "ops/writes.h"
#include "runtime/runtime.h"

namespace py = pybind11;

namespace unimem {
namespace {

// Python's side of our callbacks. Leaked, since C++ may call it during shutdown.
py::handle copy_listener, fallback_listener, shared_write_listener, engine_chooser;

template <py::handle& Callback, typename... Arguments>
void call_python(Arguments... arguments) {
  const py::gil_scoped_acquire gil;
  Callback(arguments...);
}

constexpr audit::Listener kAuditListener{&call_python<copy_listener>,
                                         &call_python<fallback_listener>};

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
  py::enum_<PagePolicy>(module, "PagePolicy")
      .value("huge_first", PagePolicy::HugeFirst)
      .value("normal_only", PagePolicy::NormalOnly)
      .value("huge_only", PagePolicy::HugeOnly)
      .value("huge1g_only", PagePolicy::Huge1GOnly);
  module.def("set_pages", [](PagePolicy value) { flags::pages = value; });
  module.def("set_transfer", [](Transfer value) { flags::transfer = value; });
  module.def("set_strict_devices", [](bool value) { flags::strict_devices = value; });
}

void bind_memory(py::module_& module) {
  py::class_<pool::SegmentSnapshot>(module, "SegmentSnapshot")
      .def_readonly("device", &pool::SegmentSnapshot::device)
      .def_readonly("address", &pool::SegmentSnapshot::address)
      .def_readonly("small", &pool::SegmentSnapshot::small)
      .def_readonly("blocks", &pool::SegmentSnapshot::blocks);
  module.def("snapshot", &pool::snapshot);
  module.def("reserve", torch::wrap_pybind_function_no_gil(pool::reserve));
  module.def("set_limit", &pool::set_limit);
  module.def("adopted_bytes", &adopted_bytes);
  module.def("set_system_root_unsafe", &set_system_root_unsafe);
}

void bind_sharing(py::module_& module) {
  py::class_<ByteLayout>(module, "ByteLayout")
      .def_readonly("address", &ByteLayout::address)
      .def_readonly("itemsize", &ByteLayout::itemsize)
      .def_readonly("sizes", &ByteLayout::sizes)
      .def_readonly("strides", &ByteLayout::strides);
  module.def("byte_layouts", checked(byte_layouts));
  module.def("set_audit_listeners", [](py::function on_copy, py::function on_fallback) {
    copy_listener = on_copy.release();
    fallback_listener = on_fallback.release();
  });
  module.def("set_auditing", [](bool on) { audit::set_listener(on ? &kAuditListener : nullptr); });
  module.def("audit_counts", [] { return std::pair(audit::retag_count(), audit::launch_count()); });
  module.def("set_shared_write_listener", [](py::function call) {
    shared_write_listener = call.release();
    set_shared_write_handler(&call_python<shared_write_listener>);
  });
}

void bind_engines(py::module_& module) {
  using without_gil = py::call_guard<py::gil_scoped_release>;
  constexpr auto kept = py::return_value_policy::reference;
  py::class_<Engine, std::unique_ptr<Engine, py::nodelete>>(module, "Engine")
      .def_property_readonly("device", &Engine::device)
      .def_property_readonly("integrated",
                             [](const Engine& engine) { return engine.facts().integrated; })
      .def_property_readonly("unified", [](const Engine& engine) { return engine.facts().unified; })
      .def_property_readonly("maps_host_memory",
                             [](const Engine& engine) { return engine.facts().maps_host_memory; })
      .def_property_readonly("driver_version",
                             [](const Engine& engine) { return engine.facts().driver_version; });
  module.def("open_cuda_engine", checked([] { return &open_cuda_engine(); }), kept);
  module.def("open_mps_engine", checked([] { return &open_metal_engine(); }), kept);
  module.def("open_xpu_engine", checked([] { return &open_xpu_engine(); }), kept);
  module.def(
      "engine_at_unsafe", [](uintptr_t address) { return reinterpret_cast<Engine*>(address); },
      kept);
  module.def("set_active_engine", &queue::set_active_engine, without_gil());
  module.def("choose_engine_lazily", [](py::function chooser) {
    engine_chooser = chooser.release();
    queue::choose_lazily(&call_python<engine_chooser>);
  });
  module.def("exchange_smallest_offload",
             [](size_t nbytes) { return smallest_offload.exchange(nbytes); });
  module.def("set_fences_removed_unsafe", &queue::set_fences_removed_unsafe);
  py::class_<UserLoan>(module, "UserLoan")
      .def_property_readonly("aliases", &UserLoan::aliases)
      .def("close", &UserLoan::close, without_gil());
  module.def("lend", checked([](const std::vector<at::Tensor>& tensors, Engine* engine) {
               return std::make_unique<UserLoan>(tensors, engine);
             }));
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
  unimem::bind_memory(module);
  unimem::bind_sharing(module);
  unimem::bind_engines(module);
  unimem::bind_runtime(module);
}
