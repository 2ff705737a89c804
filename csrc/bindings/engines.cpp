#include "bindings/bindings.h"
#include "bridge/offload_policy.h"
#include "engines/queue.h"
#include "pool/allocators.h"
#include "tensor/user_loan.h"

namespace unimem {
namespace {

py::handle engine_chooser;

}  // namespace

void bind_engines(py::module_& module) {
  using Tensors = std::vector<at::Tensor>;
  using without_gil = py::call_guard<py::gil_scoped_release>;
  constexpr auto kept = py::return_value_policy::reference;
  py::class_<Engine, std::unique_ptr<Engine, py::nodelete>>(module, "Engine")
      .def_property_readonly("device", &Engine::device)
      .def("supports", &Engine::supports)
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
      .def(py::init<Engine*>(), without_gil())
      .def("lend",
           checked([](UserLoan& loan, const Tensors& tensors, const UserLoan::Positions& returned) {
             return loan.lend(tensors, returned);
           }))
      .def("adopt", checked([](UserLoan& loan, const Tensors& results, c10::Device device) {
             return loan.adopt(results, device);
           }))
      .def("close", &UserLoan::close, without_gil());
  module.def("call_with_results_on",
             [](c10::Device device, const py::function& call, const py::object& argument) {
               const ResultScope results(device);
               return call(argument);
             });
}

}  // namespace unimem
