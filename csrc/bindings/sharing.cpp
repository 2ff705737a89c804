#include "base/scoped.h"
#include "bindings/bindings.h"
#include "move/move.h"
#include "storage/addresses.h"
#include "storage/doors.h"
#include "storage/holders.h"
#include "storage/origins.h"
#include "storage/shared_memory.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

// While one lives, no other thread gives the storage other bytes.
struct Reading {
  explicit Reading(const c10::Storage& bytes) : storage(bytes), uses(bytes, Intent::Read) {
    begin_uses(uses);
  }

  const c10::Storage storage;
  Uses uses;
};

}  // namespace

void bind_sharing(py::module_& module) {
  py::class_<ByteLayout>(module, "ByteLayout")
      .def_readonly("address", &ByteLayout::address)
      .def_readonly("itemsize", &ByteLayout::itemsize)
      .def_readonly("sizes", &ByteLayout::sizes)
      .def_readonly("strides", &ByteLayout::strides);
  py::class_<Reading>(module, "Reading").def(py::init<const c10::Storage&>());
  module.def("byte_layouts", checked(byte_layouts));
  module.def("call_sharing", [](const py::object& move, const py::object& device) {
    const Scoped sharing(forced_transfer, Transfer::Share);
    return move(device);
  });
  module.def("has_sharers", [](const at::Tensor& tensor) { return has_sharers(tensor.storage()); });
  module.def("is_moved", [](const c10::Storage& storage) {
    return may_have_holder(*storage.unsafeGetStorageImpl());
  });
  module.def("distinct_address", checked([](c10::Storage storage) {
               const void* address = distinct_address(storage);
               note_address(storage, /*offset=*/0);
               return reinterpret_cast<uintptr_t>(address);
             }));
  module.def("storage_to_read", checked(storage_to_read));
  module.def("share_storage", checked(share_storage));
  module.def("move_to_shared_memory", checked([](c10::Storage storage, c10::Storage host) {
               move_to_shared_memory(storage, host);
             }));
  module.def("in_shared_memory", &in_shared_memory);
  module.def("can_be_sent", &can_be_sent);
}

}  // namespace unimem
