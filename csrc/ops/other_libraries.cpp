#include "ops/other_libraries.h"

#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include <unordered_map>

#include "base/flags.h"
#include "bridge/bridge.h"
#include "bridge/placement.h"
#include "engines/registry.h"
#include "move/retag.h"
#include "ops/disguise.h"
#include "ops/overrides.h"
#include "ordering/queue.h"

namespace unimem {
namespace {

using c10::DispatchKey;
using torch::jit::Stack;

// Guarded by the dispatcher's lock. Each function removes a kernel.
auto& added_routes = *new std::unordered_multimap<c10::OperatorHandle, std::function<void()>>();

DispatchKey backend_key_of(c10::DeviceType type) {
  return c10::computeDispatchKey(at::kFloat, at::kStrided, type);
}

DispatchKey autograd_key_of(c10::DeviceType type) {
  return c10::getAutogradKeyFromBackend(c10::toBackendComponent(backend_key_of(type)));
}

c10::DeviceType engines_device() {
  const Engine* engine = queue::active_engine();
  return engine ? engine->device().type() : c10::kCPU;
}

void own_kernel_or_default(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (!op.hasKernelForDispatchKey(backend_key_of(engines_device()))) {
    for (const DispatchKey key :
         {DispatchKey::CompositeExplicitAutogradNonFunctional,
          DispatchKey::CompositeExplicitAutograd, DispatchKey::CompositeImplicitAutograd}) {
      if (op.hasKernelForDispatchKey(key)) return op.callBoxedForDispatchKey(key, *stack);
    }
  }
  bridge(op, keys, stack);
}

bool needs_a_gradient(const c10::OperatorHandle& op, const Stack& stack) {
  bool found = false;
  for (const c10::IValue& argument : torch::jit::last(stack, op.schema().arguments().size()))
    visit_tensors(argument, [&](const at::Tensor& operand) { found |= operand.requires_grad(); });
  return found && c10::GradMode::is_enabled();
}

// A kernel for one device's autograd is given our tensors, and may refuse them. So it is called
// only where a gradient would otherwise be lost.
void autograd_as_on_the_engine(const c10::OperatorHandle& op, Stack* stack) {
  const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  const c10::DeviceType type = engines_device();
  // The second has the fallback for an op without a derivative.
  DispatchKey key = has(DispatchKey::Autograd) ? DispatchKey::Autograd : DispatchKey::AutogradOther;
  const bool has_backend =
      has(backend_key_of(type)) || is_overridden(op) || has(DispatchKey::CompositeExplicitAutograd);
  if (has(DispatchKey::CompositeImplicitAutograd) && !has_backend)
    key = DispatchKey::CompositeImplicitAutograd;
  if (has(autograd_key_of(type)) && (!has_backend || needs_a_gradient(op, *stack)))
    key = autograd_key_of(type);
  op.callBoxedForDispatchKey(key, *stack);
}

// The library's rule casts only its own device's tensors, so ours go in disguise.
void autocast_as_meant(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  namespace autocast = at::autocast;
  const c10::DeviceType type = device_meant_by_autocast();
  const DispatchKey key = autocast::get_autocast_dispatch_key_from_device_type(type);
  if (!op.hasKernelForDispatchKey(key)) {
    constexpr auto next =
        c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, DispatchKey::AutocastPrivateUse1)
            .add(DispatchKey::PythonDispatcher);
    return op.redispatchBoxed((keys & next) - c10::autocast_dispatch_keyset, stack);
  }
  const c10::impl::ExcludeDispatchKeyGuard only_once(DispatchKey::AutocastPrivateUse1);
  const auto restore = c10::make_scope_exit([type, dtype = autocast::get_autocast_dtype(type)] {
    autocast::set_autocast_dtype(type, dtype);
  });
  autocast::set_autocast_dtype(type, autocast::get_autocast_dtype(kUnimem));
  const Engine* engine = queue::active_engine();
  if (engine && engine->has_own_routes() && engine->device().type() == type && !is_being_traced())
    return run_in_disguise(engine->device(), op, stack, key);
  op.callBoxedForDispatchKey(key, *stack);
}

void add_routes(const c10::OperatorHandle& op, c10::ArrayRef<c10::DeviceType> devices,
                bool is_torchs) {
  using c10::KernelFunction;
  const auto has = [&](DispatchKey key) { return op.hasKernelForDispatchKey(key); };
  const auto has_any = [&](DispatchKey (*key_of)(c10::DeviceType)) {
    return std::ranges::any_of(devices, [&](c10::DeviceType type) { return has(key_of(type)); });
  };
  const auto add = [&](DispatchKey key, KernelFunction kernel) {
    if (has(key)) return false;
    added_routes.emplace(op, internals::add_kernel_in_listener(op, key, std::move(kernel)));
    return true;
  };
  const bool has_both =
      has_composite_kernel(op) && has_any(&backend_key_of) && !(is_torchs && is_view(op));
  if (has_both && add(DispatchKey::PrivateUse1,
                      KernelFunction::makeFromBoxedFunction<&own_kernel_or_default>())) {
    added_routes.emplace(op, note_our_late_kernel(op));
  }
  if ((has_both && has(DispatchKey::CompositeImplicitAutograd)) ||
      (!is_torchs && has_any(&autograd_key_of))) {
    add(DispatchKey::AutogradPrivateUse1,
        KernelFunction::makeFromBoxedFunction<&autograd_as_on_the_engine>());
  }
  if (!is_torchs && (has(DispatchKey::AutocastCUDA) ||
                     has_any(&at::autocast::get_autocast_dispatch_key_from_device_type))) {
    add(DispatchKey::AutocastPrivateUse1,
        KernelFunction::makeFromBoxedFunction<&autocast_as_meant>());
  }
}

// A new listener is told of every op, under the dispatcher's lock.
struct Routing final : c10::OpRegistrationListener {
  explicit Routing(std::string_view name) : name(name) {}

  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    if (!name.empty() && op.operator_name().name != name) return;
    // The CPU's kernels for torch's own ops were all there at the import.
    const bool is_torchs = op.schema().name().starts_with("aten::");
    if (!has_kernel_from_the_import(op))
      add_routes(op, c10::ArrayRef(devices).slice(is_torchs), is_torchs);
  }
  void onOperatorDeregistered(const c10::OperatorHandle&) override {}

  const std::string_view name;
  const std::vector<c10::DeviceType> devices = [] {
    std::vector<c10::DeviceType> all = built_gpus();
    all.insert(all.begin(), c10::kCPU);
    return all;
  }();
};

struct Unrouting final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override {}
  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    while (const auto removal = added_routes.extract(op)) removal.mapped()();
  }
};

}  // namespace

void route_ops(std::string_view name) {
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  [[maybe_unused]] static const auto* const listening =
      new auto(dispatcher.addRegistrationListener(std::make_unique<Unrouting>()));
  dispatcher.addRegistrationListener(std::make_unique<Routing>(name));
}

c10::DeviceType device_meant_by_autocast() {
  return flags::stands_for != kUnimem ? flags::stands_for.load() : engines_device();
}

}  // namespace unimem
