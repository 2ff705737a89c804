#include "storage/host_reads.h"

#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>
#include <c10/core/CPUAllocator.h>

#include <unordered_set>

#include "base/audit.h"
#include "base/pending.h"
#include "storage/addresses.h"
#include "storage/doors.h"

namespace unimem {
namespace {

// Guarded by Lock::Ownership.
auto& observed_buffers = *new std::unordered_set<Buffer*>();
at::CallbackHandle observer = 0;
std::atomic<int64_t> ops_before_the_copies{0};

// How many observed ops cost what a copy of so many bytes does.
int64_t ops_worth(size_t nbytes) {
  return 256 + static_cast<int64_t>(nbytes / 4096);
}

bool overlaps_earlier_host_holder(const Holder& holder) {
  for (const Holder& earlier : holder.buffer->holders) {
    if (&earlier == &holder) break;
    if (earlier.on_host() && earlier.range.overlaps(holder.range)) return true;
  }
  return false;
}

// A storage whose address the program has is left where it is, since that address has to last.
void make_the_copies() {
  std::vector<WeakStorage> later;
  for (const Ownership lock;
       Buffer* buffer : std::vector(observed_buffers.begin(), observed_buffers.end())) {
    const size_t before = later.size();
    for (const Holder& holder : buffer->holders) {
      if (holder.on_host() && holder.storage && !holder.shares &&
          overlaps_earlier_host_holder(holder))
        later.push_back(*holder.storage);
    }
    if (later.size() == before) observe_twins(lock, *buffer, false);
  }
  for (const WeakStorage& weak : later) {
    const auto storage = weak.lock();
    if (!storage) continue;
    const auto is_needed = [&](const Ownership& lock) {
      const Holder* holder = holder_of(lock, *storage);
      return holder && !holder->only_reads && !holder->shares && !holder->says_it_is_pinned &&
             gets_the_copy(lock, *holder) && !is_address_known(lock, *storage) &&
             !audit::are_copies_forbidden &&
             own_uses(lock, *storage).queued.written_until <= pending::finished;
    };
    // The op that we are in may be any program's, and must not wait for a GPU.
    const auto copy = [&](bool) {
      return c10::GetDefaultCPUAllocator()->clone(storage->data(), storage->nbytes());
    };
    try {
      if (exchange_bytes(*storage, {is_needed, Exchange::Patience::None, copy}))
        audit::note_copy_later("two CPU tensors have held the same bytes for long",
                               storage->nbytes());
    } catch (const c10::OutOfMemoryError&) {
      break;
    }
  }
  int64_t next = ops_worth(0);
  const Ownership lock;
  for (const Buffer* buffer : observed_buffers) next += ops_worth(buffer->range.size());
  ops_before_the_copies = next;
}

struct ObservedOp final : at::ObserverContext {
  Uses uses;
};

void for_observed_storages(const c10::IValue& value,
                           c10::function_ref<void(c10::StorageImpl&)> visit) {
  if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) for_observed_storages(element, visit);
  }
  if (!value.isTensor() || !value.toTensor().defined()) return;
  const bool is_cpu = value.toTensor().is_cpu();
  if (!is_cpu && !has_other_threads) return;
  const c10::Storage& storage = value.toTensor().unsafeGetTensorImpl()->unsafe_storage();
  if (!storage) return;
  Ownership lock;
  const Holder* holder =
      (is_cpu ? holder_of : holder_of_native)(lock, *storage.unsafeGetStorageImpl());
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
  if (--ops_before_the_copies == 0) make_the_copies();
  std::unique_ptr<ObservedOp> observed;
  for (size_t i = 0; i < op.inputs().size(); ++i) {
    for_observed_storages(op.inputs()[i], [&](c10::StorageImpl& storage) {
      if (storage.device_type() == c10::kCPU && writes_bytes_of(op, i))
        return prepare_write(storage);
      if (!observed) observed = std::make_unique<ObservedOp>();
      observed->uses.list.push_back({&storage, Intent::Read});
    });
  }
  if (observed) begin_uses(observed->uses);
  return observed;
}

bool shares_with_a_native(const Ownership& lock, Buffer& buffer) {
  constexpr size_t kMostCompared = 64;  // More than that are the rows of one batch or model.
  if (buffer.native_holders == 0 || buffer.holders_on_host > 0) return buffer.native_holders > 0;
  return buffer.holder_count <= kMostCompared &&
         std::any_of(buffer.holders.begin(), buffer.holders.end(),
                     [&](Holder& holder) { return holder.is_native() && !is_alone(lock, holder); });
}

void update_observer(const Ownership& lock, Buffer& buffer) {
  const bool is_wanted =
      buffer.has_twins || (has_other_threads && shares_with_a_native(lock, buffer));
  if (std::exchange(buffer.is_observed, is_wanted) == is_wanted) return;
  if (!is_wanted) {
    observed_buffers.erase(&buffer);
    if (observed_buffers.empty()) at::removeCallback(observer), ops_before_the_copies = 0;
  } else if (observed_buffers.insert(&buffer); observed_buffers.size() == 1) {
    observer = at::addGlobalCallback(at::RecordFunctionCallback(&start_op).needsInputs(true).scopes(
        {at::RecordScope::FUNCTION}));
  }
}

}  // namespace

void observe_twins(const Ownership& lock, Buffer& buffer, bool has_twins) {
  if (!std::exchange(buffer.has_twins, has_twins) && has_twins) {
    ops_before_the_copies =
        std::max<int64_t>(ops_before_the_copies, 0) + ops_worth(buffer.range.size());
  }
  update_observer(lock, buffer);
}

void observe_natives(const Ownership& lock, Buffer& buffer) {
  update_observer(lock, buffer);
}

void note_other_threads() {
  const Ownership lock;
  if (has_other_threads.exchange(true)) return;
  for (Buffer& buffer : all_buffers_unsafe()) update_observer(lock, buffer);
}

}  // namespace unimem
