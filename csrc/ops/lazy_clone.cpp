// torch's _lazy_clone refuses a storage behind a reference count, which a move gives its source.
#include <ATen/ops/_lazy_clone_native.h>

#include "base/audit.h"
#include "engines/queue.h"
#include "ops/register.h"
#include "storage/copy_on_write.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

at::Tensor lazy_clone(const at::Tensor& self) {
  if (on_unimem(self)) queue::fence();
  const bool as_cow = can_be_cow(self.storage());
  if (!as_cow && make_exclusive(self.storage())) return at::native::_lazy_clone(self);
  // A write through another owner would go unseen, so the copy cannot wait.
  if (!as_cow) audit::note_copy("_lazy_clone of shared bytes", self.storage().nbytes());
  at::Tensor clone = at::detail::make_tensor<c10::TensorImpl>(
      (as_cow ? cow_copy : eager_copy)(self.storage(), self.device()), self.key_set(),
      self.dtype());
  clone.unsafeGetTensorImpl()->set_sizes_and_strides(self.sizes(), self.strides(),
                                                     self.storage_offset());
  return clone;
}

}  // namespace

void register_lazy_clone() {
  for (auto key : {c10::DispatchKey::CPU, c10::DispatchKey::PrivateUse1}) {
    kernels_for("aten", key).impl("_lazy_clone", TORCH_FN(lazy_clone));
  }
}

}  // namespace unimem
