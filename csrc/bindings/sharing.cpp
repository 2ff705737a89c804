#include "bindings/bindings.h"
#include "move/move.h"
#include "move/shared_writes.h"
#include "storage/copy_on_write.h"
#include "storage/shared_bytes.h"
#include "storage/shared_memory.h"
#include "storage/visibility.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

py::handle shared_write_listener, mapped_file_listener;

}  // namespace

void bind_sharing(py::module_& module) {
  py::class_<ByteLayout>(module, "ByteLayout")
      .def_readonly("address", &ByteLayout::address)
      .def_readonly("itemsize", &ByteLayout::itemsize)
      .def_readonly("sizes", &ByteLayout::sizes)
      .def_readonly("strides", &ByteLayout::strides);
  py::enum_<Witness>(module, "Witness")
      .value("cpu_result", Witness::CpuResult)
      .value("other_tensor", Witness::OtherTensor)
      .value("itself", Witness::Itself)
      .value("device_tensor", Witness::DeviceTensor);
  module.def(
      "warn_of_shared_writes",
      checked([](const std::string& op, const std::vector<at::Tensor>& tensors, bool written) {
        for (const at::Tensor& tensor : tensors) {
          if (!tensor.is_privateuseone() || !has_plain_bytes(tensor)) continue;
          warn_of_host_write(op, tensor);
          if (written) warn_of_device_write(op, tensor);
        }
      }));
  module.def("set_mapped_file_listener", [](py::function call) {
    mapped_file_listener = call.release();
    set_mapped_file_handler([](const std::string& name) {
      const py::gil_scoped_acquire gil;
      mapped_file_listener(py::bytes(name));
    });
  });
  module.def("storage_to_read", checked(storage_to_read));
  module.def("cow_address", [](const c10::Storage& storage) {
    return is_cow(storage) ? reinterpret_cast<uintptr_t>(storage.data()) : 0;
  });
  module.def("note_array", checked([](const at::Tensor& tensor) {
               // Any other storage shows that it has an array by no longer being resizable.
               if (!tensor.has_storage()) return;
               const c10::Storage& storage = tensor.storage();
               if (is_slice_of_a_file(storage.data_ptr()) || is_as_loaded(storage)) {
                 note_export(storage);
               }
             }));
  module.def("has_other_owners",
             [](const at::Tensor& tensor) { return has_other_owners(tensor.storage()); });
  module.def("learn_storage_slices", &learn_storage_slices);
  module.def("note_export", checked([](c10::Storage storage) { note_export(storage); }));
  module.def("share_storage", checked(retag_storage));
  module.def("move_to_shared_memory", checked(move_storage_to_shared_memory));
  module.def("in_shared_memory", &in_shared_memory);
  module.def("can_be_sent", &can_be_sent);
  module.def("byte_layouts", checked(byte_layouts));
  module.def("set_shared_write_listener", [](py::function call) {
    shared_write_listener = call.release();
    set_shared_write_handler(&call_python<shared_write_listener>);
  });
}

}  // namespace unimem
