#include "base/audit.h"

#include "bindings/bindings.h"

namespace unimem {
namespace {

py::handle copy_listener, fallback_listener, op_listener;
constexpr audit::Listener kCounting{&call_python<copy_listener>, &call_python<fallback_listener>,
                                    nullptr};
constexpr audit::Listener kTracing{kCounting.on_copy, kCounting.on_fallback,
                                   &call_python<op_listener, const audit::Activity&>};

}  // namespace

void bind_audit(py::module_& module) {
  using audit::Activity;
  py::class_<audit::Counts>(module, "Counts")
      .def_readonly("retags", &audit::Counts::retags)
      .def_readonly("retagged_bytes", &audit::Counts::retagged_bytes)
      .def_readonly("launches", &audit::Counts::launches)
      .def_readonly("waits", &audit::Counts::waits)
      .def_readonly("registrations", &audit::Counts::registrations)
      .def_readonly("cpu_ops", &audit::Counts::cpu_ops)
      .def_readonly("uploaded_bytes", &audit::Counts::uploaded_bytes)
      .def_readonly("downloaded_bytes", &audit::Counts::downloaded_bytes);
  module.def("audit_crossings", &audit::crossings);
  py::class_<Activity>(module, "Activity")
      .def_readonly("name", &Activity::name)
      .def_readonly("counts", &Activity::counts)
      .def_readonly("copied_bytes", &Activity::copied_bytes)
      .def_readonly("why_copied", &Activity::why_copied)
      .def_readonly("why_on_the_cpu", &Activity::why_on_the_cpu)
      .def_property_readonly("seconds", [](const Activity& activity) {
        return std::chrono::duration<double>(activity.end - activity.start).count();
      });
  module.def("set_audit_listeners",
             [](py::function on_copy, py::function on_fallback, py::function on_op) {
               copy_listener = on_copy.release();
               fallback_listener = on_fallback.release();
               op_listener = on_op.release();
             });
  module.def("set_auditing", [](bool on, bool tracing, bool forbids_copies) {
    audit::are_copies_forbidden = forbids_copies;
    audit::set_listener(tracing ? &kTracing : on ? &kCounting : nullptr);
  });
  module.def("flush_audit", &audit::flush);
  module.def("audit_counts", &audit::counts);
}

}  // namespace unimem
