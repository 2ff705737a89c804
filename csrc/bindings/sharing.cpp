#include "base/audit.h"
#include "bindings/bindings.h"
#include "bridge/writes.h"
#include "move/storages.h"
#include "storage/interprocess.h"
#include "storage/shared_bytes.h"
#include "storage/visibility.h"
#include "tensor/extents.h"

namespace unimem {
namespace {

py::handle copy_listener, fallback_listener, shared_write_listener;

constexpr audit::Listener kAuditListener{&call_python<copy_listener>,
                                         &call_python<fallback_listener>};

}  // namespace

void bind_sharing(py::module_& module) {
  py::class_<ByteLayout>(module, "ByteLayout")
      .def_readonly("address", &ByteLayout::address)
      .def_readonly("itemsize", &ByteLayout::itemsize)
      .def_readonly("sizes", &ByteLayout::sizes)
      .def_readonly("strides", &ByteLayout::strides);
  module.def("has_other_owners",
             [](const at::Tensor& tensor) { return has_other_owners(tensor.storage()); });
  module.def("learn_storage_slices", &learn_storage_slices);
  module.def("note_export", checked([](c10::Storage storage) { note_export(storage); }));
  module.def("share_storage", checked(retag_storage));
  module.def("move_to_shared_memory", checked(move_storage_to_shared_memory));
  module.def("in_shared_memory", &in_shared_memory);
  module.def("can_be_sent", &can_be_sent);
  module.def("byte_layouts", checked(byte_layouts));
  module.def("set_audit_listeners", [](py::function on_copy, py::function on_fallback) {
    copy_listener = on_copy.release();
    fallback_listener = on_fallback.release();
  });
  module.def("set_auditing", [](bool on) { audit::set_listener(on ? &kAuditListener : nullptr); });
  module.def("flush_audit", &audit::flush);
  module.def("audit_counts", &audit::counts);
  module.def("set_shared_write_listener", [](py::function call) {
    shared_write_listener = call.release();
    set_shared_write_handler(&call_python<shared_write_listener>);
  });
}

}  // namespace unimem
