#include "storage/host_reads.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include "storage/access.h"

namespace unimem {
namespace {

// Guarded by Lock::Ownership.
size_t observed_buffers = 0;
at::CallbackHandle observer = 0;

struct ObservedOp final : at::ObserverContext {
  Access access;
};

void for_observed_storages(const c10::IValue& value,
                           c10::function_ref<void(c10::StorageImpl&)> visit) {
  if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_observed_storages(element, visit);
  }
  if (!value.isTensor() || !value.toTensor().is_cpu()) return;
  const c10::Storage& storage = value.toTensor().unsafeGetTensorImpl()->unsafe_storage();
  if (!storage) return;
  Ownership lock;
  const Holder* holder = holder_of(lock, *storage.unsafeGetStorageImpl());
  if (!holder || !holder->buffer->is_observed) return;
  lock.unlock();
  visit(*storage.unsafeGetStorageImpl());
}

bool writes_bytes_of(const at::RecordFunction& call, size_t position) {
  const auto name = call.operator_name();
  const auto op = name ? c10::Dispatcher::singleton().findSchema(*name) : std::nullopt;
  if (!op || op->hasTag(at::Tag::inplace_view) || name->name == "aten::requires_grad_")
    return false;
  const auto& arguments = op->schema().arguments();
  if (arguments.size() != call.inputs().size()) return false;
  return arguments[position].alias_info() && arguments[position].alias_info()->isWrite();
}

std::unique_ptr<at::ObserverContext> start_op(const at::RecordFunction& op) {
  std::unique_ptr<ObservedOp> observed;
  for (size_t i = 0; i < op.inputs().size(); ++i) {
    for_observed_storages(op.inputs()[i], [&](c10::StorageImpl& storage) {
      if (writes_bytes_of(op, i)) return prepare_write(storage);
      if (!observed) observed = std::make_unique<ObservedOp>();
      observed->access.uses.push_back({&storage, Intent::Read});
    });
  }
  if (observed) observed->access.begin();
  return observed;
}

}  // namespace

void observe_host_reads(const Ownership&, Buffer& buffer, bool observe) {
  if (std::exchange(buffer.is_observed, observe) == observe) return;
  if (!observe && --observed_buffers == 0) at::removeCallback(observer);
  if (observe && observed_buffers++ == 0) {
    observer = at::addGlobalCallback(at::RecordFunctionCallback(&start_op).needsInputs(true).scopes(
        {at::RecordScope::FUNCTION}));
  }
}

}  // namespace unimem
