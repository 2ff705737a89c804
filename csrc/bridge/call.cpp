#include "bridge/call.h"

#include "base/audit.h"
#include "base/scoped.h"
#include "bridge/arguments.h"
#include "bridge/bridge.h"
#include "bridge/placement.h"
#include "engines/native_results.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "random/generator.h"
#include "storage/holders.h"
#include "tensor/call_loan.h"

namespace unimem {
namespace {

using torch::jit::Stack;

// Spares each op the allocation of its kernel's stack.
class ReusedStack : public Stack {
 public:
  ReusedStack() : home_(of_this_thread()) { swap(home_); }
  ~ReusedStack() {
    clear();
    swap(home_);
  }

 private:
  static Stack& of_this_thread() {
    thread_local Stack empty;
    return empty;
  }

  Stack& home_;
};

// A GPU reads a CPU operand in place like any other. If that can be a lazy copy, the host may go
// on.
at::Tensor as_unimem(const at::Tensor& operand, c10::Device device) {
  const ByteRange used = byte_range_of(operand);
  int64_t lead = 0;
  at::Tensor alias = alias_on(operand, device, [&](const c10::Storage& bytes) {
    const int64_t offset = used.begin ? used.begin - static_cast<const char*>(bytes.data()) : 0;
    const c10::Storage lazy = lazy_copy(bytes, offset, used.size(), device).storage;
    if (lazy) lead = operand.storage_offset() * operand.itemsize();
    return lazy ? lazy : alias_storage(bytes, device, Tie::AsItIs);
  });
  shift_offset(alias, -lead);
  mirror_requires_grad(operand, alias);
  return alias;
}

// It comes before any operand is declared, since it can give one other storages.
void prepare_structured_writes(const Call& call, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!call.plan.writes(arguments, i)) continue;
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      if (on_unimem(operand)) prepare_change_of_structure(call.op, arguments, operand);
    });
  }
}

void declare_operands(const Call& call, Arguments arguments, Loan& loan) {
  if (call.keys.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1) [[unlikely]]
    prepare_structured_writes(call, arguments);
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::IValue& argument = arguments[i];
    if (may_hold_tensors(argument)) {
      const Loan::Role role = call.plan.role(arguments, i);
      visit_tensors(argument, [&](const at::Tensor& operand) {
        if (on_unimem(operand)) [[likely]] {
          loan.declare(operand, role);
        } else if (role > Loan::Role::Reshapes && operand.is_cpu() && has_plain_bytes(operand)) {
          // The kernel's own write would do this too late for an alias of the same bytes.
          for_each_part(operand, [](const at::Tensor& part) {
            if (part.has_storage()) prepare_write(*part.storage().unsafeGetStorageImpl());
          });
        }
      });
    } else if (argument.isStorage() && argument.toStorage().device_type() == kUnimem) {
      loan.declare(argument.toStorage());
    }
  }
}

// At most: a row for each index, or for gather an element, or a group for each row of a grouped
// product.
size_t bytes_looked_up(const Call& call, Arguments arguments) {
  const at::Tensor& table = arguments[*call.plan.table].toTensor();
  if (call.plan.table == 1) {
    const at::Tensor& rows = arguments[0].toTensor();
    const bool picks = rows.dim() == 2 && table.dim() == 3 && rows.size(0) < table.size(0);
    return picks ? table.nbytes() / table.size(0) * rows.size(0) : table.nbytes();
  }
  const bool has_dim = arguments[1].isInt();
  size_t indices = 0;
  visit_tensors(arguments[has_dim ? 2 : 1], [&](const at::Tensor& index) {
    indices = std::max<size_t>(indices, index.numel());
  });
  const int64_t dim = has_dim ? arguments[1].toInt() : 0;
  const bool has_rows = call.op.schema().name() != "aten::gather" && table.numel() > 0 &&
                        -table.dim() <= dim && dim < table.dim();
  return indices * table.itemsize() * (has_rows ? table.numel() / table.size(dim) : 1);
}

void push_native(const Call& call, const c10::IValue& argument, Loan& loan, Stack& native) {
  const auto lent = [&](const at::Tensor& operand) -> const at::Tensor& {
    return on_unimem(operand) ? loan.alias_of(operand) : operand;
  };
  if (argument.isTensor()) [[likely]] {
    native.emplace_back(lent(argument.toTensor()));
    return;
  }
  c10::IValue& value = native.emplace_back(argument);
  Engine* engine = loan.engine();
  if (value.isList()) {
    change_tensors(value, [&](const at::Tensor& operand) { return lent(operand); });
  } else if (value.isDevice() && value.toDevice().type() == kUnimem) {
    value = engine ? engine->device() : c10::Device(c10::kCPU);
  } else if (value.isStorage() && value.toStorage().device_type() == kUnimem) {
    value = loan.alias_of(value.toStorage());
  } else if (value.isGenerator() || native.size() - 1 == call.plan.generator) {
    at::Generator generator = value.isGenerator() ? value.toGenerator() : at::Generator();
    if (!generator.defined() && call.device.type() == kUnimem) {
      generator = default_generator(call.device.index());
    }
    if (!generator.defined() || generator.device().type() != kUnimem) return;
    value = engine ? native_generator(*engine, generator) : host_generator(generator);
  }
}

// torch tries cuDNN's plans until one gets its scratch, and keeps that plan. Were we to make room
// for any, the first would evict the model at every call.
size_t most_to_evict_for(const Call& call, Arguments arguments) {
  if (!call.plan.convolves || !call.may_refuse_scratch) return SIZE_MAX;
  double nbytes = 0;
  for (const c10::IValue& argument : arguments)
    visit_tensors(argument, [&](const at::Tensor& operand) { nbytes += operand.nbytes(); });
  const at::Tensor &input = arguments[0].toTensor(), &weight = arguments[1].toTensor();
  if (call.plan.filters == 1 && std::min(input.dim(), weight.dim()) > 2 && input.numel() > 0) {
    const bool is_transposed = arguments[6].toBool();
    double result = input.nbytes() / input.size(1);
    result *= is_transposed ? weight.size(1) * arguments[8].toInt() : weight.size(0);
    const double stride = extent_of(arguments[3].toIntVector());
    nbytes += is_transposed ? result * stride : result / stride;
  }
  // Padding may add to the result.
  return static_cast<size_t>(std::clamp(1.25 * nbytes, 0.0, 0x1p62));
}

void run_kernel(Engine* engine, const Call& call, Stack& native) {
  std::optional<DrawingScope> drawing;
  if (call.plan.may_draw && !call.plan.generator && call.device.type() == kUnimem &&
      (!engine || engine->device().is_cpu())) [[unlikely]] {
    drawing.emplace(call.device);
  }
  if (engine) {
    const queue::Launch queueing(*engine);
    const NativeResults results(engine, call.device, most_to_evict_for(call, native));
    std::optional<NativeAutocast> autocast;
    if (call.plan.kernel != Loan::Kernel::Torchs) autocast.emplace(engine->device().type());
    engine->launch(call.op, keys_on(call.keys, engine->device().type()), &native);
  } else {
    const ResultScope results(call.device);
    const NativeAutocast autocast;
    call.op.redispatchBoxed(keys_on(call.keys, c10::kCPU), &native);
  }
}

// For a GPU: `arguments`, with the CPU tensors that it does not take as they are put on the device.
bool move_cpu_operands(const Call& call, Arguments arguments, Stack& moved) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& parameter = call.op.schema().arguments()[i];
    const auto stays = [&](const at::Tensor& operand) {
      return on_unimem(operand) || is_passed_as_it_is(parameter, operand);
    };
    bool all_stay = true;
    visit_tensors(arguments[i], [&](const at::Tensor& operand) { all_stay &= stays(operand); });
    if (all_stay) continue;
    if (moved.empty()) moved = arguments.vec();
    change_tensors(moved[i], [&](const at::Tensor& operand) {
      return stays(operand) ? operand : as_unimem(operand, call.device);
    });
  }
  return !moved.empty();
}

}  // namespace

std::exception_ptr run_on(Engine* engine, const Call& call) {
  const c10::FunctionSchema& schema = call.op.schema();
  Arguments arguments = torch::jit::last(call.stack, schema.arguments().size());
  Stack moved;
  if (engine && !call.passes_cpu_operands && move_cpu_operands(call, arguments, moved))
    arguments = moved;
  ReusedStack native;
  {  // The loan ends before the stack lets go of the operands.
    CallLoan loan(engine, call.plan.kernel);
    declare_operands(call, arguments, loan);
    if (engine && call.plan.table)
      loan.note_lookup(arguments[*call.plan.table].toTensor(), bytes_looked_up(call, arguments));
    if (engine && call.plan.filters) loan.note_filters(arguments[*call.plan.filters].toTensor());
    const bool leaves_bytes_alone =
        !call.plan.touches_bytes &&
        (!arguments[0].isTensor() || on_unimem(arguments[0].toTensor())) &&
        call.keys.highestPriorityTypeId() == c10::DispatchKey::PrivateUse1;
    loan.open(leaves_bytes_alone);
    std::optional<Scoped<bool>> twins;
    if (!call.plan.touches_bytes) [[unlikely]]
      twins.emplace(may_lend_lazy_twins, true);
    if (!engine) audit::note_cpu_op();
    for (const c10::IValue& argument : arguments) push_native(call, argument, loan, native);
    try {
      run_kernel(engine, call, native);
    } catch (...) {
      native.clear();  // The loan would take the aliases in it for kept ones.
      loan.finish(CallLoan::Outcome::Threw);
      if (engine) return std::current_exception();
      if (call.keys.highestPriorityTypeId() == c10::DispatchKey::PrivateUse1)
        refuse_kernel_of_another_engine(call.op);
      throw;
    }
    loan.finish(CallLoan::Outcome::Returned);
    for (size_t i = 0; i < native.size(); ++i) {
      const c10::Device target = is_operand(schema.returns()[i]) ? c10::kCPU : call.device;
      change_tensors(native[i],
                     [&](at::Tensor result) { return loan.take_back(std::move(result), target); });
    }
  }
  if (engine) audit::note_launch();
  for (size_t left = arguments.size(); left > 0; --left) call.stack.pop_back();
  for (c10::IValue& value : native) call.stack.push_back(std::move(value));
  return nullptr;
}

}  // namespace unimem
