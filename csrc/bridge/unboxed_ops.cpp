// Which ops get an unboxed kernel.
#include "base/library.h"
#include "bridge/arguments.h"
#include "bridge/placement.h"
#include "bridge/unboxed.h"

namespace unimem {
namespace {

// Whether a call of the op can be plain.
bool may_be_unboxed(const c10::OperatorHandle& op) {
  return touches_bytes(op, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) &&
         !only_swaps_bytes(op);
}

// An op can do with bare aliases if it ignores requires_grad, and returns only numbers, new tensors
// or operands that it writes. torch's structured and pointwise ops, and their other overloads, are
// all like that.
std::unordered_set<std::string_view> ops_for_bare_aliases(
    const std::vector<c10::OperatorHandle>& ops) {
  std::unordered_set<std::string_view> names = {"aten::_index_put_impl_",
                                                "aten::bucketize",
                                                "aten::complex",
                                                "aten::copy_",
                                                "aten::count_nonzero",
                                                "aten::dot",
                                                "aten::equal",
                                                "aten::fill_",
                                                "aten::hardtanh_",
                                                "aten::index_select",
                                                "aten::masked_fill_",
                                                "aten::masked_scatter_",
                                                "aten::native_group_norm",
                                                "aten::native_layer_norm",
                                                "aten::nonzero",
                                                "aten::normal_",
                                                "aten::polar",
                                                "aten::searchsorted",
                                                "aten::take",
                                                "aten::trace",
                                                "aten::uniform_",
                                                "aten::zero_"};
  for (const c10::OperatorHandle& op : ops) {
    if (op.hasKernelForDispatchKey(c10::DispatchKey::CompositeExplicitAutogradNonFunctional) ||
        op.hasTag(at::Tag::pointwise)) {
      names.insert(op.schema().name());
    }
  }
  return names;
}

// Those with a CPU kernel for the layout. Only a dense one may write, and to those come a few
// composites that are run whole on the engine.
std::vector<c10::OperatorHandle> ops_that_compute(const std::vector<c10::OperatorHandle>& all,
                                                  Layout layout, std::span<const Detour> detours) {
  std::vector<c10::OperatorHandle> ops;
  std::ranges::copy_if(all, std::back_inserter(ops), [&](const c10::OperatorHandle& op) {
    return op.hasKernelForDispatchKey(layout.on_cpu) &&
           (layout.is_dense() || !op.schema().is_mutable());
  });
  if (!layout.is_dense()) return ops;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const char* name : {"aten::abs", "aten::complex", "aten::conj_physical_", "aten::copy_"}) {
    ops.push_back(dispatcher.findSchemaOrThrow(name, ""));
  }
  for (const Detour& detour : detours) ops.push_back(dispatcher.findSchemaOrThrow(detour.op, ""));
  ops.push_back(dispatcher.findSchemaOrThrow("aten::mode", "values"));
  return ops;
}

std::vector<c10::OperatorHandle> atens_ops() {
  auto& dispatcher = c10::Dispatcher::singleton();
  std::vector<c10::OperatorHandle> ops;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op) ops.push_back(*op);
  }
  return ops;
}

void register_unboxed(const c10::OperatorHandle& op, c10::DispatchKey key,
                      const Signature& signature, c10::KernelFunction kernel) {
  static auto& registrations = *new std::vector<c10::RegistrationHandleRAII>();
  try {
    registrations.push_back(c10::Dispatcher::singleton().registerImpl(
        op.operator_name(), key, std::move(kernel), signature.for_the_dispatcher(),
        /*inferred_function_schema=*/nullptr,
        c10::str("registered at ", kLibraryFile, " with a signature")));
  } catch (const c10::Error&) {
    // One spelling can stand for two C++ types, as Tensor[] does. The dispatcher refuses the wrong
    // one, and the op stays with the bridge.
  }
}

}  // namespace

void register_unboxed_ops(std::span<const Layout> layouts, std::span<const Detour> detours) {
  const Signatures signatures;
  const std::vector<c10::OperatorHandle> all = atens_ops();
  for (const Layout layout : layouts) {
    const std::vector<c10::OperatorHandle> ops = ops_that_compute(all, layout, detours);
    const std::unordered_set<std::string_view> bare = ops_for_bare_aliases(ops);
    for (const c10::OperatorHandle& op : ops) {
      if (op.hasKernelForDispatchKey(layout.on_device) || !may_be_unboxed(op)) continue;
      const Signature* signature = signatures.find(op.schema());
      if (!signature) continue;
      const std::string& name = op.schema().name();
      const auto aliases = bare.contains(name) ? Loan::Aliases::Bare : Loan::Aliases::Whole;
      const auto detour = std::ranges::find(detours, name, &Detour::op);
      register_unboxed(op, layout.on_device, *signature,
                       unboxed_kernel(op, layout.on_cpu, *signature, aliases,
                                      detour == detours.end() ? nullptr : &*detour));
    }
  }
}

}  // namespace unimem
