#include "ops/writes.h"

#include "memory/host_views.h"
#include "memory/lazy_copy.h"
#include "ops/alias.h"

namespace unimem {
namespace {

SharedWriteHandler shared_write_handler = nullptr;

}  // namespace

void set_shared_write_handler(SharedWriteHandler handler) {
  shared_write_handler = handler;
}

void prepare_write(const std::string& op, const at::Tensor& tensor) {
  for_each_part(tensor, [&](const at::Tensor& part) {
    const c10::Storage& storage = part.storage();
    // Done on the owner, the last holder of lazy bytes takes them over. An alias would copy.
    if (is_lazy(storage)) storage.mutable_data();
    if (is_shared(storage) && write_reaches_host_view(storage, extent_of(part))) {
      shared_write_handler(op);
    }
  });
}

}  // namespace unimem
