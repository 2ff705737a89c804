#include "ops/writes.h"

#include "memory/host_views.h"
#include "memory/lazy_copy.h"
#include "ops/extents.h"
#include "ops/layouts.h"
#include "ops/values.h"

namespace unimem {
namespace {

SharedWriteHandler shared_write_handler = nullptr;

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

}  // namespace

void set_shared_write_handler(SharedWriteHandler handler) {
  shared_write_handler = handler;
}

void prepare_writes(const c10::OperatorHandle& op, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    // set_ and the like are declared as writes but leave the bytes alone.
    if (!is_written(op.schema(), arguments, i) || op.hasTag(at::Tag::inplace_view)) continue;
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      if (on_unimem(operand)) prepare_write(op.schema().name(), operand);
    });
  }
}

}  // namespace unimem
