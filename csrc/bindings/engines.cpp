#include <c10/util/ScopeExit.h>

#include "base/audit.h"
#include "bindings/bindings.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "engines/registry.h"
#include "ops/gpu_routes.h"
#include "ops/overrides.h"
#include "ordering/queue.h"
#include "ordering/side_work.h"
#include "pool/allocators.h"
#include "random/generator.h"
#include "residency/capture.h"
#include "residency/residency.h"
#include "tensor/cuda_copies.h"
#include "tensor/diversion.h"
#include "tensor/open_loan.h"

namespace unimem {
namespace {

using Tensors = std::vector<at::Tensor>;
using Positions = std::unordered_set<size_t>;

py::handle engine_chooser;

// Calls code that runs kernels on a loan's aliases. What those allocate belongs to `device`.
py::object launch(const OpenLoan& loan, const std::string& name, c10::Device device,
                  const py::function& call) {
  const audit::Span span(name);
  Engine* engine = loan.engine();
  audit::note_kernels(/*on_a_gpu=*/engine);
  if (!engine) {
    const ResultScope results(device);
    const DrawingScope drawing(device);
    return call();
  }
  py::object result;
  possible_captures += loan.is_graphed();
  const auto done = c10::make_scope_exit([&] { possible_captures -= loan.is_graphed(); });
  const queue::Launch queueing(*engine);
  const NativeResults results(loan.is_graphed() ? nullptr : engine, device);
  engine->on_its_stream([&] { result = call(); });
  return result;
}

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
  py::class_<OpenLoan>(module, "Loan")
      .def(py::init([](Engine* engine, bool is_queued) {
        const audit::Span span("start of a loan");
        const py::gil_scoped_release while_waiting;
        return new OpenLoan(engine, is_queued ? OpenLoan::Work::Queued : OpenLoan::Work::Block);
      }))
      .def("lend",
           checked([](OpenLoan& loan, const Tensors& tensors, const Positions& written,
                      const Positions& returned) { return loan.lend(tensors, written, returned); }))
      .def("try_graphing", &OpenLoan::try_graphing)
      .def("take_back", checked([](OpenLoan& loan, const Tensors& results, c10::Device device) {
             return loan.take_back_all(results, device);
           }))
      .def("finish", [](OpenLoan& loan) {
        const audit::Span span("end of a loan");
        const py::gil_scoped_release while_waiting;
        loan.finish();
      });
  module.def("launch", &launch);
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
