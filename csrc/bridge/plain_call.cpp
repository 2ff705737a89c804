#include "bridge/plain_call.h"

#include "base/audit.h"
#include "base/flags.h"
#include "bridge/bridge.h"
#include "engines/engine.h"
#include "engines/locate.h"
#include "engines/native_results.h"
#include "engines/queue.h"
#include "move/shared_writes.h"
#include "pool/allocators.h"
#include "storage/copy_on_write.h"
#include "storage/shared_memory.h"

namespace unimem {
namespace {

[[gnu::noinline]] bool reach(Engine& engine, PlainOperand& operand) {
  const at::Tensor& owner = *operand.owner;
  if (!engine.supports(owner.scalar_type())) return false;
  const std::optional<NativeBytes> found = locate(engine, storage_of(owner), owner.itemsize());
  if (found) operand.bytes = *found;
  return found.has_value();
}

[[gnu::noinline]] void launch(Engine& engine, c10::Device device,
                              c10::function_ref<void()> kernel) {
  const queue::Launch queueing(engine);
  const NativeResults results(&engine, device);
  kernel();
}

}  // namespace

bool PlainCall::admit(const at::Tensor& operand, bool written, bool apart) {
  constexpr c10::DispatchKeySet harmless(
      {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1,
       c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutocastPrivateUse1});
  c10::TensorImpl& impl = *operand.unsafeGetTensorImpl();
  if (!on_unimem(operand)) return !operand.defined() || (impl.is_wrapped_number() && !written);
  if (operands_.empty()) device_ = impl.device();
  if (impl.device() != device_) [[unlikely]]
    return false;
  if ((impl.key_set() | harmless) != harmless) [[unlikely]] {
    constexpr auto lazy =
        harmless | c10::DispatchKeySet({c10::DispatchKey::Conjugate, c10::DispatchKey::Negative});
    if ((impl.key_set() | lazy) != lazy) return false;
    needs_whole_aliases_ = needs_cpu_engine_ = true;
  }
  const c10::Storage& bytes = impl.unsafe_storage();
  c10::StorageImpl* const storage = bytes.unsafeGetStorageImpl();
  void* const data = const_cast<void*>(storage->data());
  has_joint_bytes_ |= is_shared(bytes) || is_cow(bytes);
  writes_ |= written;
  has_some_apart_ |= apart;
  if (operands_.size() >= kMostCompared) [[unlikely]] {
    if (writes_) return false;
  } else if (!apart) {  // See Note [Lent aliases keep their identity].
    PlainOperand* itself = nullptr;
    for (PlainOperand& earlier : operands_) {
      if (earlier.owned.tensor == &impl) {
        itself = &earlier;
      } else if ((written || earlier.written) && earlier.bytes.handle == data &&
                 (data || earlier.owned.storage == storage)) [[unlikely]] {
        if (earlier.owned.storage != storage) return false;
        needs_joined_storages_ = needs_cpu_engine_ = true;
      }
    }
    if (itself) [[unlikely]] {
      if (written && itself->written) return false;  // Its version takes two steps, each excused.
      if (written && has_some_apart_) return false;
      itself->written |= written;
      return true;
    }
  }
  operands_.emplace_back(operand, PlainOperand::Insides{&impl, storage}, written, data);
  return true;
}

[[gnu::noinline]] bool PlainCall::admit_from_host(const at::Tensor& operand) {
  constexpr c10::DispatchKeySet harmless({c10::DispatchKey::CPU, c10::DispatchKey::AutogradCPU,
                                          c10::DispatchKey::ADInplaceOrView,
                                          c10::DispatchKey::AutocastCPU});
  if (!operand.defined() || (operand.key_set() | harmless) != harmless || operand.requires_grad())
    return false;
  needs_cpu_engine_ = true;
  // Only the long way's aliases would show a kernel that it writes these bytes.
  const c10::Storage& bytes = storage_of(operand);
  return bytes && !is_shared(bytes) && !behind_file_proxy(bytes.data_ptr());
}

bool PlainCall::admit(const at::Generator& generator) {
  needs_cpu_engine_ = true;
  return generator.defined() && (generator.device().type() == kUnimem ||
                                 (generator.device().is_cpu() && !flags::strict_devices));
}

bool PlainCall::admit(c10::Device device) {
  if (device.type() == kUnimem) device_ = resolve_device(device.index());
  return device.type() == kUnimem;
}

bool PlainCall::choose_engine() {
  if (device_.is_cpu()) [[unlikely]]
    return false;
  engine_ = queue::active_engine(device_.index());
  return !engine_ || !needs_cpu_engine_;
}

bool PlainCall::reach_each() {
  for (PlainOperand& operand : operands_) {
    const at::Tensor& owner = *operand.owner;
    const c10::Storage& bytes = storage_of(owner);
    if (follows_versions(bytes)) warn_of_host_write(op_, owner);
    // A CPU kernel may write without saying so, and only the long way's alias would copy first.
    if (is_cow(bytes) && (!engine_ || operand.written || take_over(bytes))) [[unlikely]]
      return false;
    // A warning's handler may have given the tensor other bytes.
    operand.owned.storage = bytes.unsafeGetStorageImpl();
    operand.bytes = {const_cast<void*>(bytes.data()), 0};
    if (engine_ && !reach(*engine_, operand)) return false;
  }
  return true;
}

bool PlainCall::reach_operands() {
  if ((engine_ || has_joint_bytes_) && !reach_each()) return false;
  if (loan_.emplace(engine_, Loan::Term::TorchKernel).has_spares(operands_.size())) [[likely]]
    return true;
  loan_.reset();
  return false;
}

void PlainCall::lend(Loan::Aliases kind) {
  if (!engine_) [[likely]] {
    queue::fence();
    audit::note_cpu_op();
  }
  if (engine_ || has_joint_bytes_) {
    for (const PlainOperand& operand : operands_) {
      if (operand.written && is_shared(storage_of(*operand.owner))) {
        warn_of_device_write(op_, *operand.owner);
      }
    }
  }
  loan_->lend(std::span(operands_.data(), operands_.size()),
              needs_whole_aliases_ ? Loan::Aliases::Whole : kind);
  if (needs_joined_storages_) [[unlikely]]
    loan_->join_storages();
}

const at::Tensor* PlainCall::aliases_if_so_many(size_t count) const {
  return operands_.size() == count ? operands_.front().alias : nullptr;
}

const at::Tensor& PlainCall::alias_of(const at::Tensor& operand) {
  if (!on_unimem(operand)) return operand;
  if (next_ < operands_.size() && operands_[next_].owner->is_same(operand)) [[likely]]
    return *operands_[next_++].alias;
  const PlainOperand* earlier = operands_.begin();
  while (!earlier->owner->is_same(operand)) ++earlier;
  return *earlier->alias;
}

std::exception_ptr PlainCall::run(c10::function_ref<void()> kernel) {
  try {
    if (engine_) [[unlikely]] {
      launch(*engine_, device_, kernel);
    } else {
      const ResultScope results(device_);
      const HostAutocast autocast;
      kernel();
    }
  } catch (...) {
    loan_->finish(Loan::Outcome::Threw);
    if (!engine_) throw;
    return std::current_exception();
  }
  loan_->finish(Loan::Outcome::Returned);
  if (engine_) [[unlikely]]
    audit::note_launch();
  return nullptr;
}

}  // namespace unimem
