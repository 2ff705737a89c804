#include <torch/csrc/profiler/combined_traceback.h>

#include "bindings/bindings.h"
#include "pool/history.h"
#include "pool/pool.h"
#include "residency/budget.h"
#include "residency/residency.h"
#include "storage/buffer.h"
#include "storage/gpu_blocks.h"
#include "storage/mapped_file.h"

namespace unimem {

namespace {

// A thread that Python does not know, such as OpenMP's, may be awaited by the one with the GIL.
template <bool kWithCpp>
history::Stack gather_stack() {
  const bool python = Py_IsInitialized() && PyGILState_GetThisThreadState();
  return torch::CapturedTraceback::gather(python, /*script=*/true, kWithCpp);
}

// Each event's stack, innermost frame first. Stacks share the frames that they have in common.
py::list frames_of(const std::vector<history::Event>& events) {
  std::vector<torch::CapturedTraceback*> stacks;
  for (const history::Event& event : events) {
    if (event.stack) stacks.push_back(static_cast<torch::CapturedTraceback*>(event.stack.get()));
  }
  const torch::SymbolizedTracebacks found = torch::symbolize(stacks);
  std::vector<py::dict> frames;
  for (const auto& frame : found.all_frames) {
    frames.emplace_back(py::arg("filename") = frame.filename, py::arg("line") = frame.lineno,
                        py::arg("name") = frame.funcname);
  }
  py::list all;
  auto next = found.tracebacks.begin();
  for (const history::Event& event : events) {
    py::list stack;
    if (event.stack) {
      for (const uint64_t index : *next++) stack.append(frames[index]);
    }
    all.append(stack);
  }
  return all;
}

void bind_history(py::module_& module) {
  using history::Action, history::Event;
  py::enum_<Action>(module, "Action")
      .value("alloc", Action::Alloc)
      .value("free", Action::Free)
      .value("segment_alloc", Action::SegmentAlloc)
      .value("segment_free", Action::SegmentFree)
      .value("oom", Action::OutOfMemory);
  py::class_<Event>(module, "MemoryEvent")
      .def_readonly("action", &Event::action)
      .def_readonly("device", &Event::device)
      .def_readonly("address", &Event::address)
      .def_readonly("size", &Event::size)
      .def_readonly("microseconds", &Event::microseconds)
      .def_readonly("available", &Event::available);
  module.def("frames_of", &frames_of);
  module.def("start_history", [](bool events, int stacks, bool cpp, size_t most, bool clear) {
    const auto gather = cpp ? &gather_stack<true> : &gather_stack<false>;
    history::configure({{stacks >= 1, events, stacks >= 2, stacks >= 3, most, gather}}, clear);
  });
  module.def("stop_history", [](bool clear) { history::configure(std::nullopt, clear); });
  module.def("history", [] {
    history::Snapshot found = history::snapshot();
    return std::pair(std::move(found.events), std::move(found.live));
  });
}

}  // namespace

void bind_memory(py::module_& module) {
  py::class_<pool::SegmentSnapshot>(module, "SegmentSnapshot")
      .def_readonly("device", &pool::SegmentSnapshot::device)
      .def_readonly("address", &pool::SegmentSnapshot::address)
      .def_readonly("small", &pool::SegmentSnapshot::small)
      .def_readonly("blocks", &pool::SegmentSnapshot::blocks);
  module.def("snapshot", &pool::snapshot);
  module.def("reserve", torch::wrap_pybind_function_no_gil(pool::reserve));
  module.def("set_limit", &pool::set_limit);
  module.def("adopted_ranges", [](c10::Device device) {
    std::vector<std::pair<uintptr_t, size_t>> found;
    for (const ByteRange& range : adopted_ranges(device)) {
      found.emplace_back(reinterpret_cast<uintptr_t>(range.begin), range.size());
    }
    return found;
  });
  module.def("set_gpu_cap", &budget::set_cap);
  module.def("gpu_bytes", [] {
    const Ownership lock;
    return std::tuple(gpu_blocks.bytes.load(), gpu_blocks.peak_bytes.load(),
                      gpu_blocks.replica_bytes.load());
  });
  module.def("is_writing_back", &residency::is_writing_back);
  module.def("reset_gpu_peak", [] { gpu_blocks.peak_bytes = gpu_blocks.bytes.load(); });
  module.def("is_on_gpu", [](const c10::Storage& storage) { return is_on_gpu(storage); });
  module.def("tells_written_pages", &tells_written_pages);
  bind_history(module);
}

}  // namespace unimem
