#include "move/shared_writes.h"

#include "base/torch_internals.h"
#include "move/view_replay.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

SharedWriteHandler shared_write_handler = nullptr;

// The storage of a move's source that lives only because autograd keeps a view's base.
const c10::StorageImpl* unreachable_source(const at::Tensor& tensor) {
  if (!tensor.is_view()) return nullptr;
  const at::TensorBase& base = tensor._base();
  const bool unreachable =
      base.has_storage() && base.storage().use_count() == 1 &&
      !internals::is_reachable_from_python(base) &&
      base.use_count() <= internals::has_python_object(base) + moved_views_of(base);
  return unreachable ? base.storage().unsafeGetStorageImpl() : nullptr;
}

}  // namespace

void set_shared_write_handler(SharedWriteHandler handler) {
  shared_write_handler = handler;
}

void watch_move(const at::Tensor& source, const at::Tensor& result) {
  c10::SmallVector<const c10::Storage*, 3> sources;
  for_each_part(source, [&](const at::Tensor& part) { sources.push_back(&part.storage()); });
  size_t next = 0;
  for_each_part(result, [&](const at::Tensor& part) {
    watch({*sources[next++], part.storage(), byte_range_of(part), repeats_elements(part),
           result.unsafeGetTensorImpl()->version_counter()});
  });
}

[[gnu::noinline]] void warn_of_host_write(std::string_view op, const at::Tensor& tensor) {
  if (!has_plain_bytes(tensor) || tensor._is_zerotensor()) return;
  for_each_part(tensor, [&](const at::Tensor& part) {
    if (was_written_by_host(part.storage())) shared_write_handler(op, Witness::DeviceTensor);
  });
}

[[gnu::noinline]] void warn_of_device_write(std::string_view op, const at::Tensor& tensor) {
  for_each_part(tensor, [&](const at::Tensor& part) {
    const c10::Storage& storage = part.storage();
    if (!is_shared(storage)) return;
    const Witness witness =
        witness_of_write(storage, byte_range_of(part), unreachable_source(tensor));
    if (witness != Witness::None) shared_write_handler(op, witness);
    excuse_version(storage, tensor.unsafeGetTensorImpl()->version_counter());
  });
}

}  // namespace unimem
