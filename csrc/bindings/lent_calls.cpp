#include "bindings/lent_calls.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Generator.h>
#include <torch/csrc/autograd/python_variable.h>

#include "base/audit.h"
#include "bridge/bridge.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "random/generator.h"
#include "storage/origins.h"
#include "tensor/call_loan.h"
#include "tensor/repeated_loan.h"

namespace unimem {
namespace {

using Tensors = std::vector<at::Tensor>;
using Positions = std::unordered_set<size_t>;

constexpr int kDeepest = 4;  // A container may hold itself.

// In a compiled graph's call, whether Inductor may use a CUDA graph.
thread_local std::optional<bool> may_use_cuda_graph;

py::object owned(py::handle object) {
  return py::reinterpret_borrow<py::object>(object);
}

const at::Tensor* tensor_in(py::handle object) {
  PyObject* pointer = object.ptr();
  const bool is_tensor =
      THPVariable_CheckExact(pointer) ||
      PyType_IsSubtype(Py_TYPE(pointer), reinterpret_cast<PyTypeObject*>(THPVariableClass));
  return is_tensor ? &THPVariable_Unpack(pointer) : nullptr;
}

const at::Generator* generator_in(py::handle object) {
  const bool is_one =
      PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(THPGeneratorClass));
  return is_one ? &reinterpret_cast<THPGenerator*>(object.ptr())->cdata : nullptr;
}

c10::Device device_of(py::handle leaf) {
  if (const at::Tensor* tensor = tensor_in(leaf)) return tensor->device();
  if (const at::Generator* generator = generator_in(leaf)) return generator->device();
  return reinterpret_cast<THPDevice*>(leaf.ptr())->device;
}

// A GPU's alias cannot follow a tensor to its copy, so this comes before the loan opens.
void prepare_cpu_write(const at::Tensor& tensor) {
  if (tensor.is_cpu() && is_dense(tensor) && storage_of(tensor) &&
      may_have_holder(*storage_of(tensor).unsafeGetStorageImpl())) {
    static_cast<void>(Export(storage_of(tensor)));
  }
}

// What the kernels of `call` allocate belongs to `device`, unless Inductor graphs them.
py::object launch(Engine* engine, bool is_graphed, c10::Device device,
                  c10::function_ref<py::object()> call) {
  audit::note_kernels(/*on_a_gpu=*/engine);
  if (!engine) {
    const ResultScope results(device);
    const DrawingScope drawing(device);
    return call();
  }
  py::object result;
  possible_captures += is_graphed;
  const auto done = c10::make_scope_exit([&] { possible_captures -= is_graphed; });
  const queue::Launch queueing(*engine);
  const Scoped at_work(engine_at_work, engine);
  const NativeResults results(is_graphed ? nullptr : engine, device);
  engine->on_its_stream([&] { result = call(); });
  return result;
}

bool has_dense_gradient(const at::Tensor& tensor) {
  if (!tensor.requires_grad() || !tensor.is_leaf()) return false;
  const at::Tensor& gradient = tensor.grad();
  return gradient.defined() && is_dense(gradient) && has_plain_bytes(gradient);
}

py::object call(py::handle function, py::handle args, py::handle kwargs) {
  PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// `written` has the positions and the names of the arguments that the function may write, or is
// None for all. Without a `chosen` engine it is the active one.
py::object call_lending(const std::string& name, const py::object& function, const py::tuple& args,
                        const py::dict& kwargs, const py::object& written,
                        std::optional<Engine*> chosen) {
  const audit::Span span(name);
  std::optional<c10::Device> device;
  c10::SmallVector<std::pair<at::Tensor, bool>, 8> operands;
  Tensors with_gradients;
  const auto look_at = [&](py::handle key, py::handle argument) {
    for_each_leaf(argument, [&](py::handle leaf) {
      const at::Tensor* tensor = tensor_in(leaf);
      const bool writes =
          tensor && (written.is_none() || PySet_Contains(written.ptr(), key.ptr()) == 1);
      if (!is_to_be_lent(leaf)) return writes ? prepare_cpu_write(*tensor) : void();
      if (tensor) operands.emplace_back(*tensor, writes);
      if (writes && has_dense_gradient(*tensor)) {  // An optimizer in C++ asks the weight for it.
        operands.emplace_back(tensor->grad(), true);
        with_gradients.push_back(*tensor);
      }
      if (!device) device = resolve_device(device_of(leaf).index());
    });
  };
  for (size_t i = 0; i < args.size(); ++i) look_at(py::int_(i), args[i]);
  for (const auto& [key, argument] : kwargs) look_at(key, argument);
  if (!device) return call(function, args, kwargs);

  Engine* engine = chosen ? *chosen : queue::active_engine(device->index());
  CallLoan loan(engine, Loan::Kernel::Declared);
  for (const auto& [operand, writes] : operands) {
    Loan::check_dtype(engine, operand);
    loan.declare(operand, writes ? Loan::Role::Writes : Loan::Role::Reads);
  }
  loan.open(/*leaves_bytes_alone=*/false);
  for (const auto& [operand, writes] : operands) loan.alias_of(operand);
  for (const at::Tensor& weight : with_gradients)
    loan.alias_of(weight).mutable_grad() = loan.alias_of(weight.grad());
  const auto part_them = c10::make_scope_exit([&] {
    for (const at::Tensor& weight : with_gradients) loan.alias_of(weight).mutable_grad().reset();
  });
  const c10::Device native = engine ? engine->device() : c10::kCPU;
  const auto lend = [&](py::handle leaf) {
    if (!is_to_be_lent(leaf)) return owned(leaf);
    if (const at::Tensor* tensor = tensor_in(leaf)) return py::cast(loan.alias_of(*tensor));
    if (const at::Generator* ours = generator_in(leaf))
      return py::cast(engine ? native_generator(*engine, *ours) : host_generator(*ours));
    return py::cast(native);
  };
  py::object result;
  try {
    result = launch(engine, /*is_graphed=*/false, *device, [&] {
      const NativeAutocast autocast(native.type());
      return call(function, with_leaves(args, lend, -1), with_leaves(kwargs, lend, -1));
    });
  } catch (...) {
    loan.finish(CallLoan::Outcome::Threw);
    throw;
  }
  loan.finish(CallLoan::Outcome::Returned);
  const auto was_given = [&](py::handle leaf) {
    bool found = false;
    for (const py::handle all : {py::handle(args), py::handle(kwargs)})
      for_each_leaf(all, [&](py::handle given) { found |= given.is(leaf); });
    return found;
  };
  return with_leaves(result, [&](py::handle leaf) {
    const at::Tensor* tensor = tensor_in(leaf);
    if (engine && THPDevice_Check(leaf.ptr()) && device_of(leaf) == native)
      return py::cast(*device);
    if (!tensor || (!engine && was_given(leaf))) return owned(leaf);
    return py::cast(loan.take_back(*tensor, *device));
  });
}

// A compiled graph with the loan around it.
class LentGraph {
 public:
  // `outputs` has the positions of the results that belong to each device.
  LentGraph(Engine* engine, c10::Device device, size_t inputs, const Positions& written,
            const Positions& returned,
            std::vector<std::pair<c10::Device, std::vector<size_t>>> outputs, bool has_cuda_graph,
            py::function check_sharers)
      : engine_(engine),
        device_(device),
        outputs_(std::move(outputs)),
        has_cuda_graph_(has_cuda_graph),
        check_sharers_(std::move(check_sharers)) {
    for (size_t i = 0; i < inputs; ++i)
      inputs_.push_back({written.contains(i), returned.contains(i)});
  }

  // It empties `inputs`, so that each is freed after its last use.
  py::list run(const py::object& compiled, const py::list& inputs) {
    const audit::Span span("compiled graph");
    TORCH_CHECK(inputs.size() == inputs_.size(), "The compiled graph takes ", inputs_.size(),
                " inputs.");
    // Another thread's call, or one inside this one, makes its own.
    std::unique_ptr<State> state =
        idle_ ? std::move(idle_) : std::make_unique<State>(engine_, inputs_, has_cuda_graph_);
    py::list results;
    try {
      state->lend(inputs, inputs_, check_sharers_);
      results = launch_lent(state->loan, compiled, inputs);
    } catch (...) {
      state->loan.end(/*kept=*/true);
      throw;
    }
    state->end(inputs);
    idle_ = std::move(state);
    return results;
  }

 private:
  struct State {
    struct Alias {
      py::object object, owner;
      Py_ssize_t python_references = 0;
      size_t references = 0;
    };

    State(Engine* engine, const std::vector<RepeatedLoan::Input>& inputs, bool has_cuda_graph)
        : loan(engine, inputs, has_cuda_graph), given(inputs.size()), aliases(inputs.size()) {}

    void lend(const py::list& inputs, const std::vector<RepeatedLoan::Input>& roles,
              const py::function& check_sharers) {
      for (size_t i = 0; i < given.size(); ++i) {
        aliases[i].owner = owned(PyList_GET_ITEM(inputs.ptr(), i));
        const at::Tensor* tensor = tensor_in(aliases[i].owner);
        given[i] = tensor && on_unimem(*tensor) ? tensor : nullptr;
        if (!tensor || !roles[i].is_written) continue;
        if (storage_of(*tensor) && has_sharers(storage_of(*tensor)))
          check_sharers(aliases[i].owner, inputs);
        prepare_cpu_write(*tensor);
      }
      loan.start(given);
      bool has_new_aliases = false;
      for (size_t i = 0; i < given.size(); ++i) {
        Alias& known = aliases[i];
        if (!loan.recurs(i)) known.object = {};
        if (!given[i]) continue;
        const at::Tensor& alias = loan.alias_at(i, *given[i]);
        if (loan.recurs(i) &&
            !(known.object && THPVariable_Unpack(known.object.ptr()).is_same(alias)))
          known.object = py::cast(alias), has_new_aliases = true;
        PyList_SetItem(inputs.ptr(), i,
                       (known.object ? py::object(known.object) : py::cast(alias)).release().ptr());
      }
      loan.forget_the_others(given);
      for (size_t i = 0; i < given.size(); ++i) {
        if (!loan.recurs(i)) aliases[i].owner = {};
      }
      if (has_new_aliases) count_references();
    }

    // As they are once the graph has emptied its list.
    void count_references() {
      ska::flat_hash_map<PyObject*, Py_ssize_t> in_the_list;
      for (const Alias& alias : aliases) ++in_the_list[alias.object.ptr()];
      for (Alias& alias : aliases) {
        if (!alias.object) continue;
        alias.python_references = Py_REFCNT(alias.object.ptr()) - in_the_list[alias.object.ptr()];
        alias.references = THPVariable_Unpack(alias.object.ptr()).use_count();
      }
    }

    void end(const py::list& inputs) {
      PyList_SetSlice(inputs.ptr(), 0, PY_SSIZE_T_MAX, nullptr);
      const bool kept =
          !loan.are_storages_unshared() || std::ranges::any_of(aliases, [](const Alias& alias) {
            return alias.object &&
                   (Py_REFCNT(alias.object.ptr()) > alias.python_references ||
                    THPVariable_Unpack(alias.object.ptr()).use_count() > alias.references);
          });
      loan.end(kept);
      for (Alias& alias : aliases) {
        alias.owner = {};
        if (kept) alias.object = {};
      }
    }

    RepeatedLoan loan;
    std::vector<const at::Tensor*> given;
    std::vector<Alias> aliases;
  };

  py::list launch_lent(RepeatedLoan& loan, const py::object& compiled, const py::list& inputs) {
    const Scoped graphing(may_use_cuda_graph, loan.is_graphed());
    const py::object made =
        launch(engine_, loan.is_graphed(), device_, [&] { return compiled(inputs); });
    const auto results = py::reinterpret_steal<py::list>(PySequence_List(made.ptr()));
    if (!results) throw py::error_already_set();
    for (const auto& [device, positions] : outputs_) {
      Tensors natives;
      for (const size_t position : positions)
        natives.push_back(results[position].cast<at::Tensor>());
      const Tensors ours = loan.take_back_all(natives, device);
      for (size_t i = 0; i < ours.size(); ++i) results[positions[i]] = ours[i];
    }
    return results;
  }

  Engine* const engine_;
  const c10::Device device_;
  const std::vector<std::pair<c10::Device, std::vector<size_t>>> outputs_;
  const bool has_cuda_graph_;
  const py::function check_sharers_;  // For a written input that shares its bytes.
  std::vector<RepeatedLoan::Input> inputs_;
  std::unique_ptr<State> idle_;  // Guarded by the GIL.
};

}  // namespace

py::object with_leaves(py::handle value, Change change, int depth) {
  PyObject* object = value.ptr();
  if (tensor_in(value) || THPDevice_Check(object) || generator_in(value)) return change(value);
  const bool is_dict = PyDict_Check(object);
  if (depth == kDeepest || !(is_dict || PyList_Check(object) || PyTuple_Check(object)))
    return owned(value);
  py::object changed;
  if (is_dict) {
    for (const auto& [key, part] : py::reinterpret_borrow<py::dict>(value)) {
      const py::object made = with_leaves(part, change, depth + 1);
      if (made.is(part)) continue;
      (changed ? changed : changed = value.attr("copy")())[key] = made;
    }
    return changed ? changed : owned(value);
  }
  for (Py_ssize_t i = 0; i < PySequence_Fast_GET_SIZE(object); ++i) {
    const py::object part = owned(PySequence_Fast_GET_ITEM(object, i));
    py::object made = with_leaves(part, change, depth + 1);
    if (made.is(part)) continue;
    if (!changed) changed = py::reinterpret_steal<py::object>(PySequence_List(object));
    PyList_SetItem(changed.ptr(), i, made.release().ptr());
  }
  if (!changed || PyList_Check(object)) return changed ? changed : owned(value);
  if (PyTuple_CheckExact(object)) return py::tuple(changed);
  return py::getattr(value, "_make", py::type::of(value))(changed);
}

void for_each_leaf(py::handle argument, c10::function_ref<void(py::handle)> visit) {
  with_leaves(argument, [&](py::handle leaf) { return visit(leaf), owned(leaf); });
}

bool is_to_be_lent(py::handle leaf) {
  const at::Tensor* tensor = tensor_in(leaf);
  if (tensor) return on_unimem(*tensor) && has_plain_bytes(*tensor) && is_dense(*tensor);
  return device_of(leaf).type() == kUnimem;
}

void bind_lent_calls(py::module_& module) {
  py::class_<OpenLoan>(module, "Loan")
      .def(py::init([](Engine* engine) {
        const audit::Span span("start of a loan");
        const py::gil_scoped_release while_waiting;
        return new OpenLoan(engine, OpenLoan::Work::Block);
      }))
      .def("lend",
           checked([](OpenLoan& loan, const Tensors& tensors) { return loan.lend(tensors); }))
      .def("finish", [](OpenLoan& loan) {
        const audit::Span span("end of a loan");
        const py::gil_scoped_release while_waiting;
        loan.finish();
      });
  py::class_<LentGraph>(module, "LentGraph")
      .def(py::init<Engine*, c10::Device, size_t, const Positions&, const Positions&,
                    std::vector<std::pair<c10::Device, std::vector<size_t>>>, bool, py::function>())
      .def("run", checked([](LentGraph& graph, const py::object& compiled, const py::list& inputs) {
             return graph.run(compiled, inputs);
           }));
  module.def("call_lending",
             checked([](const std::string& name, const py::object& function, const py::tuple& args,
                        const py::dict& kwargs, const py::object& written) {
               return call_lending(name, function, args, kwargs, written, std::nullopt);
             }));
  module.def("call_lending_to",
             checked([](Engine* engine, const std::string& name, const py::object& function,
                        const py::tuple& args, const py::dict& kwargs) {
               return call_lending(name, function, args, kwargs, py::none(), engine);
             }));
  module.def("may_use_cuda_graph", [] { return may_use_cuda_graph; });
  module.def("is_in_lent_call", &means_the_stock_gpu);
  module.def("launch", [](Engine* engine, const std::string& name, c10::Device device,
                          const py::function& function) {
    const audit::Span span(name);
    return launch(engine, /*is_graphed=*/false, device, [&] { return function(); });
  });
  module.def("call_as_lent", [](Engine* engine, const py::function& function) {
    const Scoped at_work(engine_at_work, engine);
    return function();
  });
}

}  // namespace unimem
