#include "bindings/bindings.h"
#include "engines/engine.h"
#include "move/move.h"
#include "move/retag.h"
#include "native/freeing.h"
#include "native/move.h"
#include "native/writes.h"
#include "storage/addresses.h"
#include "storage/host_reads.h"

namespace unimem {
namespace {

py::handle native_engine_chooser;

std::variant<Engine*, std::string> ask_for_an_engine(c10::Device gpu) {
  const py::gil_scoped_acquire gil;
  const py::object found = native_engine_chooser(gpu);
  if (py::isinstance<py::str>(found)) return found.cast<std::string>();
  return found.cast<Engine*>();
}

}  // namespace

void bind_native_moves(py::module_& module) {
  module.def("set_native_engine_chooser", [](py::function chooser) {
    native_engine_chooser = chooser.release();
    native::engine_for = &ask_for_an_engine;
  });
  module.def("move_storage_to_stock_gpu",
             checked([](const c10::Storage& storage, c10::Device gpu, bool non_blocking) {
               return move_storage_to_stock_gpu(storage, gpu, non_blocking);
             }));
  module.def("is_on_hosts_bytes", [](const c10::Storage& storage) {
    return native::is_on_hosts_bytes(*storage.unsafeGetStorageImpl());
  });
  module.def("prepare_native_write", checked([](const at::Tensor& tensor) {
               native::prepare_write(*tensor.storage().unsafeGetStorageImpl());
             }));
  module.def("prepare_native_sending", checked([](const c10::Storage& storage) {
               native::prepare_sending(*storage.unsafeGetStorageImpl());
             }));
  module.def("end_native_mappings", checked([](uintptr_t address, size_t nbytes) {
               end_native_mappings(ByteRange::at(reinterpret_cast<const void*>(address), nbytes));
             }));
  module.def("note_other_threads", &note_other_threads);
  module.def("free_native_bytes", &native::wait_and_free);

  // For tests: of small tensors, and on an engine whose device is the CPU.
  module.def("set_smallest_native_move", [](size_t nbytes) { native::smallest_move = nbytes; });
  module.def("move_natively", checked([](const at::Tensor& source, Engine& engine) {
               const LazyMove moved = native_move(source, engine, at::MemoryFormat::Preserve,
                                                  /*may_have_offset=*/true);
               TORCH_CHECK(!moved.refusal, moved.refusal);
               return moved.result;
             }));
}

}  // namespace unimem
