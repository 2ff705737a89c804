#include "bridge/placement.h"

#include "base/flags.h"
#include "bridge/arguments.h"
#include "engines/registry.h"
#include "ordering/queue.h"
#include "residency/eviction.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

bool starts_with_any(const std::string& name, std::initializer_list<std::string_view> prefixes) {
  return std::any_of(prefixes.begin(), prefixes.end(),
                     [&](std::string_view prefix) { return name.starts_with(prefix); });
}

bool must_draw_on_the_cpu(const c10::OperatorHandle& op, Arguments arguments) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded) ||
      !draws_random_numbers(op.schema(), arguments)) {
    return false;
  }
  for (const c10::IValue& argument : arguments) {
    if (!argument.isGenerator() || !argument.toGenerator().defined()) continue;
    const c10::Device device = argument.toGenerator().device();
    if (device.type() != kUnimem) return device.is_cpu();
  }
  return flags::random == Random::Cpu && op.hasKernelForDispatchKey(c10::DispatchKey::CPU);
}

// An engine's aliases cannot show a kernel that two storages share their bytes, so it would miss an
// overlap that the CPU refuses.
bool has_operand_that_shares(const c10::Storage& written, Arguments arguments) {
  bool found = false;
  for (const c10::IValue& argument : arguments) {
    visit_tensors(argument, [&](const at::Tensor& operand) {
      found |= operand.has_storage() && operand.storage().data() == written.data() &&
               operand.storage().unsafeGetStorageImpl() != written.unsafeGetStorageImpl();
    });
  }
  return found;
}

// Whether the op can start afresh after its kernel threw. It must not meet values that the kernel
// changed. `has_not_written` is what the error tells of a kernel that writes one tensor.
bool may_start_afresh(const c10::OperatorHandle& op, const Plan& plan, Arguments arguments,
                      bool has_not_written) {
  const c10::FunctionSchema& schema = op.schema();
  std::vector<const void*> read, overwritten;
  bool updates = false, updates_a_list = false, has_cpu_operand = false;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const bool written = plan.writes(arguments, i), out = schema.arguments()[i].is_out();
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      has_cpu_operand |= operand.is_cpu() && !operand.unsafeGetTensorImpl()->is_wrapped_number();
      updates |= written && !out;
      updates_a_list |= written && arguments[i].isList();
      if (const void* data = storage_of(operand).unsafeGetStorageImpl())
        (out ? overwritten : read).push_back(data);
    });
  }
  for (const void* data : overwritten) updates |= std::count(read.begin(), read.end(), data) > 0;
  if (plan.kernel != Loan::Kernel::Torchs) return !schema.is_mutable();
  // torch's kernels look at dtypes and devices, and size their outputs, before they write. In a
  // list they do so for one tensor after another.
  return !updates_a_list && (!updates || has_not_written || has_cpu_operand);
}

// The cpu engine then computes what the engine lacks, or raises the CPU's error.
bool may_run_on_the_cpu(const c10::OperatorHandle& op, const Plan& plan, Arguments arguments,
                        const c10::Error& error) {
  if (dynamic_cast<const c10::OutOfMemoryError*>(&error) ||
      dynamic_cast<const c10::AcceleratorError*>(&error) ||
      !(op.hasKernelForDispatchKey(c10::DispatchKey::CPU) || has_composite_kernel(op))) {
    return false;
  }
  return may_start_afresh(op, plan, arguments,
                          dynamic_cast<const c10::NotImplementedError*>(&error) ||
                              dynamic_cast<const CannotGrow*>(&error));
}

// Each library has its own words for it, and torch gives none of them a type.
bool is_of_a_driver_without_memory(const c10::Error& error) {
  constexpr std::string_view words[] = {"error: out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED",
                                        "OUT_OF_DEVICE_MEMORY"};
  return std::ranges::any_of(words, [&](auto some) { return error.msg().find(some) != some.npos; });
}

// A structured op's composite only calls its out= form.
c10::OperatorHandle form_with_the_kernels(const c10::OperatorHandle& op) {
  using Key = c10::DispatchKey;
  if (op.hasKernelForDispatchKey(Key::CPU) || !op.hasKernelForDispatchKey(Key::Meta) ||
      !op.hasKernelForDispatchKey(Key::CompositeExplicitAutogradNonFunctional)) {
    return op;
  }
  std::string name = op.schema().name();
  if (name.ends_with('_')) name.pop_back();
  return c10::Dispatcher::singleton().findSchema({name, "out"}).value_or(op);
}

}  // namespace

bool has_composite_kernel(const c10::OperatorHandle& op) {
  using c10::DispatchKey;
  return op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd);
}

bool is_view(const c10::OperatorHandle& op) {
  const auto& returns = op.schema().returns();
  return !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
}

bool has_kernel(const Engine& engine, const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  // A quantized result keeps its scales for kernels that only the CPU has.
  if (op.hasKernelForDispatchKey(engine.key())) return !name.starts_with("aten::quantize_");
  // The stock device would run the composite, unless that is CPU code in disguise.
  return has_composite_kernel(op) &&
         !starts_with_any(name, {"aten::mkldnn_", "aten::_nnpack_", "aten::_grid_sampler_2d_cpu"});
}

bool draws_random_numbers(const c10::FunctionSchema& schema, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string_view name = schema.arguments()[i].name();
    const c10::IValue& value = arguments[i];
    if ((name == "dropout" || name == "dropout_p") && value.isDouble() && value.toDouble() == 0) {
      return false;
    }
    if ((name == "train" || name == "training") && value.isBool() && !value.toBool()) return false;
  }
  return std::string_view(schema.name()) != "aten::_fused_sdp_choice";
}

bool is_passed_as_it_is(const c10::Argument& argument, const at::Tensor& operand) {
  if (!operand.is_cpu()) return !on_unimem(operand);
  // embedding_bag's offsets have the name of a nested tensor's, but belong on the device.
  return operand.dim() == 0 || (belongs_on_host(argument) && argument.name() != "offsets");
}

void refuse_kernel_of_another_engine(const c10::OperatorHandle& called) {
  using c10::DispatchKey;
  const c10::OperatorHandle op = form_with_the_kernels(called);
  if (op.hasKernelForDispatchKey(DispatchKey::CPU) || has_composite_kernel(op)) return;
  constexpr const char* remedy =
      " kernel, and this call runs on unimem's cpu engine. It needs that GPU's engine, which "
      "`torch-unimem info` explains, or a CPU kernel.";
  for (const GpuKind* kind : gpu_kinds()) {
    const DispatchKey gpu = c10::computeDispatchKey(at::kFloat, at::kStrided, kind->type);
    TORCH_CHECK_NOT_IMPLEMENTED(!op.hasKernelForDispatchKey(gpu), called.schema().name(),
                                " has only a ", gpu, remedy);
  }
  // A build of torch has no trace of the kernels of GPUs that it is not for.
  TORCH_CHECK_NOT_IMPLEMENTED(
      !op.schema().name().starts_with("aten::") ||
          op.hasKernelForAnyDispatchKey(c10::DispatchKeySet(
              {DispatchKey::SparseCPU, DispatchKey::SparseCsrCPU, DispatchKey::QuantizedCPU,
               DispatchKey::NestedTensorCPU, DispatchKey::MkldnnCPU})),
      called.schema().name(), " has only a GPU", remedy);
}

std::string reason_to_stay(const Engine& engine, const c10::OperatorHandle& op, const Plan& plan,
                           c10::DispatchKeySet keys, Arguments arguments) {
  constexpr std::string_view not_dense = "an operand is not dense";
  if (keys.highestPriorityTypeId() != c10::DispatchKey::PrivateUse1) return std::string(not_dense);
  std::string reason;
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i].isStorage()) reason = "it takes a storage";
    if (!may_hold_tensors(arguments[i])) continue;
    const bool written = plan.writes(arguments, i);
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      if (!is_dense(operand) || !has_plain_bytes(operand) || operand._is_zerotensor()) {
        reason = not_dense;
      } else if (!on_unimem(operand) && written) {
        reason = "it writes a CPU tensor";
      } else if (!engine.supports(operand.scalar_type()) &&
                 (on_unimem(operand) || operand.dim() > 0)) {
        reason = c10::str("the engine lacks ", c10::getDtypeNames(operand.scalar_type()).first);
      } else if (written && has_sharers(storage_of(operand)) &&
                 has_operand_that_shares(storage_of(operand), arguments)) {
        reason = "its operands share moved bytes";
      }
    });
  }
  if (!reason.empty()) return reason;
  if (!has_kernel(engine, op)) return "the engine has no kernel";
  const bool draws_on_the_cpu = plan.may_draw && must_draw_on_the_cpu(op, arguments);
  return draws_on_the_cpu ? "random numbers come from the CPU's stream" : "";
}

bool prepare_second_try(Engine& engine, const c10::OperatorHandle& op, const Plan& plan,
                        Arguments arguments, std::exception_ptr refusal) try {
  std::rethrow_exception(refusal);
} catch (const c10::Error& error) {
  if (!engine.has_own_memory() || running_capture) return false;
  if (is_of_a_driver_without_memory(error)) {
    eviction::give_room_to_driver(engine);
  } else if (!plan.convolves) {
    return false;
  }
  // A pointwise op is one kernel, which was not loaded.
  return may_start_afresh(op, plan, arguments, op.hasTag(at::Tag::pointwise));
}

std::string reason_after_refusal(const c10::OperatorHandle& op, const Plan& plan,
                                 Arguments arguments, std::exception_ptr refusal) {
  try {
    std::rethrow_exception(refusal);
  } catch (const c10::Error& error) {
    queue::synchronize();  // If the cause is a lost engine, this says so.
    if (!may_run_on_the_cpu(op, plan, arguments, error)) throw;
    const std::string& message = error.msg();
    return "the engine's kernel refused: " +
           message.substr(0, std::min<size_t>(message.find('\n'), 100));
  }
}

}  // namespace unimem
