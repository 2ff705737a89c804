// is_pinned() gives a copy's answer, whatever a driver says of the bytes.
#include <ATen/ops/is_pinned_native.h>

#include "base/library.h"
#include "mapping/locate.h"
#include "ops/register.h"
#include "storage/buffer.h"

namespace unimem {
namespace {

bool is_pinned(const at::Tensor& self, std::optional<c10::Device> device) {
  c10::StorageImpl& storage = *self.storage().unsafeGetStorageImpl();
  if (const Ownership lock; const Holder* holder = holder_of(lock, storage)) {
    if (holder->says_it_is_pinned) return true;
  }
  return at::native::is_pinned(self, device) && !is_registered_by_us(storage.data());
}

}  // namespace

void register_pinning() {
  kernels_for("aten", c10::DispatchKey::CPU).impl("is_pinned", TORCH_FN(is_pinned));
}

}  // namespace unimem
