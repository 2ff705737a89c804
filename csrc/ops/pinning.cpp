// is_pinned() gives a copy's answer, whatever a driver says of the bytes.
#include <ATen/ops/is_pinned_native.h>

#include "base/library.h"
#include "mapping/locate.h"
#include "ops/register.h"
#include "pool/pool.h"
#include "storage/origins.h"
#include "storage/uses.h"

namespace unimem {
namespace {

// One that is no move's result may have come from one through NumPy or DLPack.
bool says_it_is_pinned(c10::StorageImpl& storage) {
  const Ownership lock;
  const Holder* own = holder_of(lock, storage);
  if (own && own->is_copy) return own->says_it_is_pinned;
  // Such a result goes to that heap when it gets its copy.
  if (!(own && own->shares) && pool::heap_of(storage.data()) == pool::kPinned) return true;
  return !storage.resizable() &&
         is_in_pinned_export(lock, ByteRange::at(storage.data(), storage.nbytes()));
}

bool is_pinned(const at::Tensor& self, std::optional<c10::Device> device) {
  c10::StorageImpl& storage = *self.storage().unsafeGetStorageImpl();
  if (says_it_is_pinned(storage)) return true;
  return at::native::is_pinned(self, device) && !is_registered_by_us(storage.data());
}

}  // namespace

void register_pinning() {
  kernels_for("aten", c10::DispatchKey::CPU).impl("is_pinned", TORCH_FN(is_pinned));
}

}  // namespace unimem
