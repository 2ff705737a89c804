#include "bridge/plain_call.h"

#include "base/audit.h"
#include "bridge/bridge.h"
#include "engines/engine.h"
#include "engines/locate.h"
#include "engines/native_results.h"
#include "engines/queue.h"
#include "move/shared_writes.h"
#include "pool/allocators.h"
#include "storage/copy_on_write.h"

namespace unimem {
namespace {

bool share_their_bytes(const c10::Storage& a, const c10::Storage& b) {
  return a.data() == b.data() && (a.data() || a.unsafeGetStorageImpl() == b.unsafeGetStorageImpl());
}

}  // namespace

bool PlainCall::admit(const at::Tensor& operand, bool written, bool apart) {
  constexpr c10::DispatchKeySet harmless(
      {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1,
       c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::AutocastPrivateUse1});
  const c10::TensorImpl& impl = *operand.unsafeGetTensorImpl();
  if (!on_unimem(operand)) return !operand.defined() || (impl.is_wrapped_number() && !written);
  if (operands_.empty()) device_ = impl.device();
  if ((impl.key_set() | harmless) != harmless || impl.device() != device_) return false;
  const c10::Storage& bytes = storage_of(operand);
  writes_ |= written;
  if (operands_.size() >= kMostCompared) {
    if (writes_) return false;
  } else if (!apart) {  // See Note [Lent aliases keep their identity].
    PlainOperand* itself = nullptr;
    for (PlainOperand& earlier : operands_) {
      if (earlier.owner->is_same(operand)) {
        itself = &earlier;
      } else if ((written || earlier.written) &&
                 share_their_bytes(storage_of(*earlier.owner), bytes)) {
        return false;
      }
    }
    if (itself) {
      if (written && itself->written) return false;  // Its version takes two steps, each excused.
      itself->written |= written;
      return true;
    }
  }
  operands_.emplace_back(operand, written);
  return true;
}

bool PlainCall::choose_engine() {
  if (operands_.empty()) return false;
  engine_ = queue::active_engine(device_.index());
  return true;
}

bool PlainCall::reach_operands() {
  for (PlainOperand& operand : operands_) {
    const at::Tensor& owner = *operand.owner;
    const c10::Storage& bytes = storage_of(owner);
    if (follows_versions(bytes)) warn_of_host_write(op_, owner);
    // A CPU kernel may write without saying so, and only the long way's alias would copy first.
    if (is_cow(bytes) && (!engine_ || operand.written || take_over(bytes))) return false;
    if (!engine_) {
      operand.bytes = {const_cast<void*>(bytes.data()), 0};
      continue;
    }
    if (!engine_->supports(owner.scalar_type())) return false;
    const std::optional<NativeBytes> found = locate(*engine_, bytes, owner.itemsize());
    if (!found) return false;
    operand.bytes = *found;
  }
  if (loan_.emplace(engine_, Loan::Term::TorchKernel).has_spares(operands_.size())) return true;
  loan_.reset();
  return false;
}

void PlainCall::lend(Loan::Aliases kind) {
  if (!engine_) {
    queue::fence();
    audit::note_cpu_op();
  }
  for (const PlainOperand& operand : operands_) {
    if (operand.written && is_shared(storage_of(*operand.owner))) {
      warn_of_device_write(op_, *operand.owner);
    }
  }
  loan_->lend(std::span(operands_.data(), operands_.size()), kind);
}

const at::Tensor& PlainCall::alias_of(const at::Tensor& operand) {
  if (!on_unimem(operand)) return operand;
  const auto is_it = [&](const PlainOperand& each) { return each.owner->is_same(operand); };
  if (next_ < operands_.size() && is_it(operands_[next_])) return *operands_[next_++].alias;
  return *std::find_if(operands_.begin(), operands_.end(), is_it)->alias;
}

std::exception_ptr PlainCall::run(c10::function_ref<void()> kernel) {
  try {
    if (engine_) {
      const queue::Launch queueing(*engine_);
      const NativeResults results(engine_, device_);
      kernel();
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
  if (engine_) audit::note_launch();
  return nullptr;
}

}  // namespace unimem
