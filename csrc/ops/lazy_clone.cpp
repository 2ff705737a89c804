// torch's _lazy_clone refuses a storage with our deleter, which a move gives its source.
#include <ATen/ops/_lazy_clone_native.h>

#include "base/audit.h"
#include "ops/register.h"
#include "residency/link.h"
#include "tensor/alias.h"

namespace unimem {
namespace {

at::Tensor lazy_clone(const at::Tensor& self) {
  const c10::Storage& bytes = self.storage();
  if (self.is_cpu() && !may_have_holder(*bytes.unsafeGetStorageImpl())) {
    c10::StorageImpl& impl = *bytes.unsafeGetStorageImpl();
    // resize_ leaves our hook on a storage that it has given other bytes.
    if (internals::deleter_of(impl) != &internals::cow_deleter)
      internals::set_materializer(impl, nullptr);
    return at::native::_lazy_clone(self);
  }
  const LazyCopy lazy = lazy_copy(bytes, /*offset=*/0, bytes.nbytes(), self.device());
  if (lazy.refusal) audit::note_copy(lazy.refusal, bytes.nbytes());
  return same_view_on(lazy.refusal ? eager_copy(bytes, self.device()) : lazy.storage, self);
}

}  // namespace

void register_lazy_clone() {
  for (auto key : {c10::DispatchKey::CPU, c10::DispatchKey::PrivateUse1}) {
    kernels_for("aten", key).impl("_lazy_clone", TORCH_FN(lazy_clone));
  }
}

}  // namespace unimem
