#include <c10/util/ScopeExit.h>

#include "base/flags.h"
#include "bindings/bindings.h"
#include "native/writes.h"
#include "ops/register.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "pool/numpy_allocations.h"
#include "random/generator.h"
#include "runtime/backward.h"
#include "runtime/runtime.h"
#include "runtime/slot.h"
#include "storage/doors.h"
#include "storage/holders.h"
#include "storage/mapped_file.h"
#include "storage/write_hook.h"

namespace unimem {
namespace {

void bind_flags(py::module_& module) {
  py::enum_<Transfer>(module, "Transfer")
      .value("cow", Transfer::Cow)
      .value("share", Transfer::Share)
      .value("copy", Transfer::Copy);
  py::enum_<Random>(module, "Random").value("engine", Random::Engine).value("cpu", Random::Cpu);
  py::enum_<PagePolicy>(module, "PagePolicy")
      .value("huge_first", PagePolicy::HugeFirst)
      .value("normal_only", PagePolicy::NormalOnly)
      .value("huge_only", PagePolicy::HugeOnly)
      .value("huge1g_only", PagePolicy::Huge1GOnly);
  py::enum_<Placement>(module, "Placement")
      .value("auto", Placement::Auto)
      .value("host", Placement::Host);
  module.def("set_placement", [](Placement value) { flags::placement = value; });
  module.def("set_pages", [](PagePolicy value) { flags::pages = value; });
  module.def("set_transfer", [](Transfer value) { flags::transfer = value; });
  module.def("set_random", [](Random value) { flags::random = value; });
  module.def("set_native_moves", [](bool value) { flags::native_moves = value; });
  module.def("set_strict_devices", [](bool value) { flags::strict_devices = value; });
}

void bind_runtime(py::module_& module) {
  module.def("register_backend", checked([](bool beside_a_gpu) {
               without_gil = [](const std::function<void()>& call) {
                 std::optional<py::gil_scoped_release> released;
                 if (Py_IsInitialized() && PyGILState_Check()) released.emplace();
                 call();
               };
               slot::take(beside_a_gpu);
               register_autograd_engine();
               register_allocators();
               register_device_allocator();
               register_uses();
               register_write_hook();
               native::register_writes();
               register_mapped_files();
               pool::give_way_to_numpy();
               register_storage_aliasing();
               register_guard();
               register_hooks();
               register_ops();
               watch_exports();
               register_autocast();
               register_profiler();
               register_profiler_lane();
             }));
  module.def("is_slot_rebound", &slot::is_rebound);
  module.def("rebind_write_hook", &register_write_hook);
  module.def("note_use", &flags::note_use);
  module.def("is_in_use", [] { return flags::in_use.load(); });
  module.def("call_with_slot", [](bool ours, const py::object& call, const py::args& arguments) {
    const slot::View view(ours);
    return call(*arguments);
  });
  module.def("call_as_backward",
             checked([](const std::vector<at::Tensor>& roots,
                        const std::vector<at::Tensor>& gradients, const py::function& call) {
               const auto edges = torch::autograd::collect_next_edges(roots);
               std::optional<py::gil_scoped_release> while_waiting(std::in_place);
               const BackwardPass pass(edges, gradients);
               while_waiting.reset();
               return call(pass.needs_two_roots());
             }));
  module.def("redirect_device_names", [](py::function means_the_gpu) {
    static const py::handle ask = means_the_gpu.release();
    return redirect_device_names([] { return PyGILState_Check() && ask().cast<bool>(); });
  });
  module.def("stand_for",
             [](const std::string& kind) { flags::stands_for = c10::Device(kind).type(); });
  // For one of torch's own types, which Python would not let us change.
  module.def("set_type_attribute",
             [](const py::type& type, const char* name, const py::object& value) {
               auto* changed = reinterpret_cast<PyTypeObject*>(type.ptr());
               const auto flags = changed->tp_flags & Py_TPFLAGS_IMMUTABLETYPE;
               changed->tp_flags &= ~flags;
               const auto restore = c10::make_scope_exit([&] { changed->tp_flags |= flags; });
               py::setattr(type, name, value);
             });
  module.def("device_count", checked(device_count));
  module.def("resolve_index", checked(resolve_index));
  module.def("default_generator",
             checked([](c10::DeviceIndex index) { return default_generator(index); }));
}

}  // namespace

}  // namespace unimem

PYBIND11_MODULE(_C, module) {
  // torch_unimem/_base/build_check.py finds this text in the file, before loading it.
  module.doc() = "Built for torch==" UNIMEM_BUILT_FOR ";";
  unimem::bind_flags(module);
  unimem::bind_audit(module);
  unimem::bind_memory(module);
  unimem::bind_sharing(module);
  unimem::bind_exports(module);
  unimem::bind_engines(module);
  unimem::bind_lent_calls(module);
  unimem::bind_extensions(module);
  unimem::bind_triton(module);
  unimem::bind_gpu_addresses(module);
  unimem::bind_native_moves(module);
  unimem::bind_runtime(module);
}
