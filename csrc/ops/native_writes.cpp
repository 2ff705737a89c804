#include "ops/native_writes.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <unordered_map>
#include <unordered_set>

#include "base/audit.h"
#include "base/locks.h"
#include "base/torch_internals.h"
#include "bridge/arguments.h"
#include "bridge/plan.h"
#include "native/move.h"
#include "native/writes.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

constexpr c10::DispatchKey kInFront = c10::DispatchKey::BackendSelect;

// Guarded by Lock::Engine, which comes after the dispatcher's lock. Each function removes a kernel.
auto& kernels_in_front = *new std::unordered_map<c10::OperatorHandle, std::function<void()>>();
auto& resting_ops = *new std::unordered_set<c10::OperatorHandle>();
std::atomic<uint64_t> wakings{0};

void go_on(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kInFront), stack);
}

// Null unless the tensor's bytes are those of one storage.
c10::StorageImpl* storage_if_any(const at::Tensor& tensor) {
  return storage_of(tensor).unsafeGetStorageImpl();
}

void prepare_part(const at::Tensor& part) {
  if (c10::StorageImpl* storage = storage_if_any(part)) native::prepare_write(*storage);
}

void before_writing_op(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  if (const uint64_t seen = wakings; !native::is_any_watched()) {
    const std::lock_guard lock(mutex_for(Lock::Engine));
    if (seen == wakings) resting_ops.insert(op), internals::set_skipped(op, kInFront, true);
  } else {
    std::optional<Plan> place;
    const Plan& plan = Plan::of(op, place);
    const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!plan.changes_bytes(arguments, i)) continue;
      visit_tensors(arguments[i], [](const at::Tensor& written) {
        has_plain_bytes(written) ? for_each_part(written, prepare_part) : prepare_part(written);
      });
    }
  }
  go_on(op, keys, stack);
}

// Not every GPU's kernel for it asks the allocator where tensor/diversion.h hears that.
void before_record_stream(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, 2);
  if (c10::StorageImpl* storage = storage_if_any(arguments[0].toTensor()))
    native::note_stream(internals::pointer_of(*storage), arguments[1].toStream());
  go_on(op, keys, stack);
}

// torch's lazy clones refuse such bytes, too.
void before_lazy_clone(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       torch::jit::Stack* stack) {
  at::Tensor& self = stack->back().toTensor();
  c10::StorageImpl* storage = storage_if_any(self);
  if (!storage || !native::is_on_hosts_bytes(*storage)) {
    // One that has left the host's bytes may still have our hook.
    if (storage && (self.is_cuda() || self.is_xpu()) &&
        internals::deleter_of(*storage) != &internals::cow_deleter)
      internals::set_materializer(*storage, nullptr);
    return go_on(op, keys, stack);
  }
  audit::note_copy("lazy clone of a native move's result", storage->nbytes());
  self = same_view_on(native::stock_copy(self.storage()), self);
}

// The dispatcher calls it under its lock, for every op that there is or will be.
struct PuttingInFront final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    using c10::KernelFunction;
    const std::string& name = op.schema().name();
    if (op.hasKernelForDispatchKey(kInFront)) return;
    const KernelFunction kernel =
        name == "aten::record_stream"
            ? KernelFunction::makeFromBoxedFunction<&before_record_stream>()
        : name == "aten::_lazy_clone" ? KernelFunction::makeFromBoxedFunction<&before_lazy_clone>()
        : Plan::may_change_bytes(op)  ? KernelFunction::makeFromBoxedFunction<&before_writing_op>()
                                      : KernelFunction();
    if (!kernel.isValid()) return;
    const std::lock_guard lock(mutex_for(Lock::Engine));
    kernels_in_front.emplace(op, internals::add_kernel_in_listener(op, kInFront, kernel));
  }

  void onOperatorDeregistered(const c10::OperatorHandle& op) override {
    const std::lock_guard lock(mutex_for(Lock::Engine));
    resting_ops.erase(op);
    if (const auto removal = kernels_in_front.extract(op)) removal.mapped()();
  }
};

void watch_ops() {
  [[maybe_unused]] static const auto* const listening = new auto(
      c10::Dispatcher::singleton().addRegistrationListener(std::make_unique<PuttingInFront>()));
  const std::lock_guard lock(mutex_for(Lock::Engine));
  ++wakings;
  for (const c10::OperatorHandle& op : resting_ops) internals::set_skipped(op, kInFront, false);
  resting_ops.clear();
}

}  // namespace

void register_native_writes() {
  native::watch_ops = &watch_ops;
}

}  // namespace unimem
