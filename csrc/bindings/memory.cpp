#include "bindings/bindings.h"
#include "pool/pool.h"
#include "storage/adopted.h"

namespace unimem {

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
}

}  // namespace unimem
