#include "tensor/read_loan.h"

#include "storage/deferred_copy.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

constexpr c10::DispatchKeySet kHarmlessKeys({c10::DispatchKey::PrivateUse1,
                                             c10::DispatchKey::AutogradPrivateUse1,
                                             c10::DispatchKey::ADInplaceOrView,
                                             c10::DispatchKey::AutocastPrivateUse1});

// Whether the kernel left the alias as it was lent, and kept no hold on it.
bool is_reusable(const at::Tensor& alias) {
  const c10::TensorImpl& impl = *alias.unsafeGetTensorImpl();
  return alias.use_count() == 1 && alias.weak_use_count() == 1 &&
         impl.unsafe_storage().use_count() == 1 && !impl.autograd_meta();
}

}  // namespace

struct ReadLoan::Shelf {
  at::Tensor aliases[kMostOperands];
  const c10::Storage* owners[kMostOperands] = {};
  size_t used = 0;

  static Shelf& of_this_thread() {
    thread_local Shelf shelf;
    return shelf;
  }
};

ReadLoan::ReadLoan() : shelf_(Shelf::of_this_thread()), first_(shelf_.used) {}

ReadLoan::~ReadLoan() {
  while (shelf_.used > first_) {
    at::Tensor& alias = shelf_.aliases[--shelf_.used];
    if (is_reusable(alias)) continue;
    alias.storage().set_data_ptr_noswap(share_bytes(*shelf_.owners[shelf_.used], c10::kCPU));
    alias.reset();
  }
}

bool ReadLoan::accepts(const at::Tensor& operand) {
  const c10::TensorImpl& impl = *operand.unsafeGetTensorImpl();
  if (!on_unimem(operand)) return impl.is_wrapped_number();
  if (device_.is_cpu()) device_ = impl.device();
  return (impl.key_set() | kHarmlessKeys) == kHarmlessKeys && impl.device() == device_ &&
         !is_lazy(impl.unsafe_storage()) && first_ + ++accepted_ <= kMostOperands;
}

bool ReadLoan::accepts(const at::ITensorListRef& operands) {
  return std::all_of(operands.begin(), operands.end(), [&](const at::Tensor& operand) {
    return on_unimem(operand) && accepts(operand);
  });
}

const at::Tensor& ReadLoan::lend(const at::Tensor& operand) {
  if (!on_unimem(operand)) return operand;
  at::Tensor& alias = shelf_.aliases[shelf_.used];
  if (!alias.defined()) {
    c10::Storage empty = alias_storage({nullptr, c10::kCPU}, /*nbytes=*/0, /*resizable=*/false);
    alias = at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, std::move(empty),
                                                     c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                     operand.dtype());
  }
  const c10::Storage& owner = operand.storage();
  alias.storage().set_data_ptr_noswap({const_cast<void*>(owner.data()), c10::kCPU});
  alias.storage().set_nbytes(owner.nbytes());
  reshape_as_bare_cpu_tensor(alias, operand);
  shelf_.owners[shelf_.used++] = &owner;
  return alias;
}

at::ITensorListRef ReadLoan::lend(const at::ITensorListRef& operands) {
  const at::Tensor* aliases = shelf_.aliases + shelf_.used;
  for (const at::Tensor& operand : operands) lend(operand);
  return at::TensorList(aliases, operands.size());
}

at::Tensor ReadLoan::adopt(at::Tensor result) const {
  if (is_sole_holder(result)) {
    retag_in_place_unsafe(result, device_);
    return result;
  }
  return alias_on(result, device_, [&](const c10::Storage& bytes) {
    for (size_t i = first_; i < shelf_.used; ++i) {
      if (shelf_.aliases[i].storage().is_alias_of(bytes)) return *shelf_.owners[i];
    }
    return share_storage(bytes, device_);
  });
}

}  // namespace unimem
