#include "base/audit.h"
#include "bindings/bindings.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "engines/registry.h"
#include "ops/gpu_routes.h"
#include "ops/other_libraries.h"
#include "ops/overrides.h"
#include "ops/traced_attention.h"
#include "ordering/queue.h"
#include "ordering/side_work.h"
#include "random/generator.h"
#include "residency/capture.h"
#include "residency/residency.h"
#include "tensor/alias.h"
#include "tensor/cuda_copies.h"
#include "tensor/diversion.h"

namespace unimem {
namespace {

py::handle engine_chooser;

}  // namespace

void bind_engines(py::module_& module) {
  constexpr auto kept = py::return_value_policy::reference;
  py::class_<EngineFacts>(module, "EngineFacts")
      .def_readonly("integrated", &EngineFacts::integrated)
      .def_readonly("unified", &EngineFacts::unified)
      .def_readonly("maps_host_memory", &EngineFacts::maps_host_memory)
      .def_readonly("driver_version", &EngineFacts::driver_version)
      .def_readonly("working_set_bytes", &EngineFacts::working_set_bytes);
  py::class_<Engine, std::unique_ptr<Engine, py::nodelete>>(module, "Engine")
      .def_property_readonly("device", &Engine::device)
      .def_property_readonly("facts", &Engine::facts)
      .def_property_readonly("has_own_routes", &Engine::has_own_routes)
      .def_property_readonly("holds_results", &residency::is_on)
      .def_property_readonly("lost", &queue::is_lost)
      .def_readwrite("total_memory", &Engine::total_memory)
      .def("prefer_own_memory", &Engine::prefer_own_memory)
      .def("supports", &Engine::supports);
  module.def("gpu_kinds", [] {
    std::vector<std::string> names;
    for (const GpuKind* kind : gpu_kinds()) names.push_back(c10::DeviceTypeName(kind->type, true));
    return names;
  });
  module.def("survey_gpu",
             checked([](c10::Device gpu) { return gpu_kind(gpu.type()).survey(gpu.index()); }));
  module.def("open_gpu", checked(open_gpu), kept);
  module.def("divert_allocator", checked(divert_allocator));
  module.def("set_active_engine", [](Engine* engine) {
    const py::gil_scoped_release while_waiting;
    queue::set_active_engine(engine);
    if (engine) pass_on_seed(*engine);
  });
  module.def("choose_engine_lazily", [](py::function chooser) {
    engine_chooser = chooser.release();
    queue::choose_lazily(&call_python<engine_chooser>);
  });
  module.def("active_engine", checked([] { return queue::active_engine(); }), kept);
  module.def("chosen_engine", &queue::chosen_engine, kept);
  module.def("has_gpu_route", &has_gpu_route);
  module.def("overridden_ops", &overridden_ops);
  module.def("route_ops", checked([](const std::string& name) { route_ops(name); }));
  module.def("device_meant_by_autocast",
             [] { return c10::DeviceTypeName(device_meant_by_autocast(), /*lower_case=*/true); });
  module.def("shape_on", &shape_on);
  // Its device is an attribute in Python.
  module.def("set_keys_of_fake", [](const at::Tensor& fake, c10::Device device) {
    internals::TensorFields::set_keys(*fake.unsafeGetTensorImpl(),
                                      keys_on(fake.key_set(), device.type()));
  });
  module.def("note_capture",
             checked([](c10::Device gpu, bool starts) { note_capture(gpu.type(), starts); }));
  py::class_<Capture>(module, "Capture")
      .def(py::init([](Engine* engine, int64_t stream, c10::Device device) {
        const py::gil_scoped_release while_waiting;
        return new Capture(engine, c10::Stream(c10::Stream::UNSAFE, device, stream));
      }))
      .def("end", &Capture::end)
      .def("replay", checked([](Capture& capture, const py::function& launch) {
             const audit::Span span("CUDA graph");
             audit::note_kernels(/*on_a_gpu=*/true);
             capture.replay([&] { launch(); });
           }));
  module.def("has_open_batch", &has_open_batch);
  module.def("end_batch", checked([] { end_batch(); }));
  module.def("is_capturing", [] { return running_capture != 0; });
}

}  // namespace unimem
