#include "bridge/writes.h"

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/QuantizerBase.h>

#include "base/audit.h"
#include "bridge/values.h"
#include "engines/queue.h"
#include "move/shared_writes.h"
#include "storage/interprocess.h"
#include "storage/lazy_copy.h"
#include "tensor/alias.h"
#include "tensor/extents.h"
#include "tensor/layouts.h"

namespace unimem {
namespace {

// Note [Only bytes are shared]
// A sparse tensor's shape and count, and a quantized one's scale, belong to one side of a move. An
// op that changed them along with the bytes would leave the other side with indices out of range,
// or values that it misreads. So before such an op the written tensor gets bytes of its own.
bool may_change_structure(const c10::OperatorHandle& op, Arguments arguments,
                          const at::Tensor& written) {
  if (is_dense(written) || written.is_nested()) return false;
  const std::string& name = op.schema().name();
  if (written.is_quantized()) {
    if (name.starts_with("quantized::")) return true;
    if (name != "aten::copy_" || !arguments[1].toTensor().is_quantized()) return false;
    return !written.quantizer()->equalTo(arguments[1].toTensor().quantizer());
  }
  if (name == "aten::_coalesced_" || name == "aten::fill_" || name == "aten::normal_") return false;
  if (written.is_sparse() && !impl_as<at::SparseTensorImpl>(written).coalesced()) return true;
  bool alone = true;
  for (const c10::IValue& argument : arguments) {
    visit_tensors(argument, [&](const at::Tensor& operand) {
      alone &= operand.is_same(written) || (is_dense(operand) && operand.dim() == 0);
    });
  }
  return !(alone && op.hasTag(at::Tag::pointwise));
}

// The old storages stay as they are, since pointers to their bytes may have been exported. Shared
// memory stays shared, as on the CPU.
void stop_sharing(const at::Tensor& tensor) {
  bool copied = false;
  const at::Tensor own = alias_on(tensor, tensor.device(), [&](const c10::Storage& bytes) {
    if (!has_other_owners(bytes) || in_shared_memory(bytes)) return bytes;
    audit::note_copy("change to the structure of a moved tensor", bytes.nbytes());
    copied = true;
    return eager_copy(bytes, tensor.device());
  });
  if (copied) become(tensor, own);
}

// set_ and the like count as writes, but leave the old bytes alone.
bool only_swaps_bytes(const c10::OperatorHandle& op) {
  return op.hasTag(at::Tag::inplace_view) ||
         std::string_view(op.schema().name()) == "aten::_cudnn_rnn_flatten_weight";
}

void prepare_write(const std::string& op, const at::Tensor& tensor) {
  for_each_part(tensor, [&](const at::Tensor& part) {
    const c10::Storage& storage = part.storage();
    // Done on the owner, the last holder of lazy bytes takes them over. An alias would copy.
    if (!take_over(storage)) {
      queue::fence();  // The other holder may be the queue.
      materialize(storage);
    }
  });
  warn_of_device_write(op, tensor);
}

}  // namespace

void prepare_writes(const c10::OperatorHandle& op, Arguments arguments) {
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_written(op.schema(), arguments, i)) continue;
    visit_tensors(arguments[i], [&](const at::Tensor& operand) {
      if (!on_unimem(operand)) return;
      if (may_change_structure(op, arguments, operand)) stop_sharing(operand);
      if (!only_swaps_bytes(op)) {
        prepare_write(op.schema().name(), operand);
      } else if (operand.has_storage()) {
        excuse_version(operand.storage(), operand.unsafeGetTensorImpl()->version_counter());
      }
    });
  }
}

}  // namespace unimem
