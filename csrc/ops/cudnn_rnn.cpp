#include "ops/cudnn_rnn.h"

#include <ATen/autocast_mode.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/_cudnn_rnn_flatten_weight.h>

#include "base/audit.h"
#include "bridge/arguments.h"
#include "storage/doors.h"
#include "tensor/alias.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

bool may_move(const std::vector<at::Tensor>& weights) {
  std::unordered_set<const void*> seen;
  return std::all_of(weights.begin(), weights.end(), [&](const at::Tensor& weight) {
    const c10::Storage& bytes = weight.storage();
    return weight.is_leaf() && bytes.use_count() == 1 &&
           can_relocate(Ownership(), *bytes.unsafeGetStorageImpl()) &&
           seen.insert(bytes.unsafeGetStorageImpl()).second;
  });
}

}  // namespace

void prepare_cudnn_rnn(const c10::FunctionSchema& schema, c10::IValue* arguments) {
  const auto named = [&](const char* name) -> c10::IValue& {
    return arguments[*schema.argumentIndexWithName(name)];
  };
  c10::IValue& buffer = named("weight_buf");
  const bool autocast = at::autocast::is_autocast_enabled(kUnimem);
  if (autocast) {
    const at::ScalarType dtype = at::autocast::get_autocast_dtype(kUnimem);
    for (const char* name : {"input", "weight", "hx", "cx"}) {
      change_tensors(named(name), [&](const at::Tensor& operand) {
        return at::autocast::cached_cast(dtype, operand, kUnimem);
      });
    }
  }
  std::vector<at::Tensor> weights = named("weight").toTensorVector();
  if (buffer.isTensor() && buffer.toTensor().defined() &&
      buffer.toTensor().dtype() == weights[0].dtype()) {
    return;
  }

  const bool for_good = !autocast && may_move(weights);
  size_t nbytes = 0;
  for (at::Tensor& weight : weights) {
    nbytes += payload_bytes(weight);
    weight = for_good ? weight : alias_on(weight, weight.device(), [](auto& same) { return same; });
  }
  if (!autocast) {
    audit::note_copy(for_good ? "re-homed once, into the one buffer that cuDNN's RNNs need"
                              : "RNN weights with other holders, packed for cuDNN",
                     nbytes);
  }
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const c10::NoGradGuard no_grad;
  const auto number = [&](const char* name) { return named(name).toInt(); };
  buffer = at::_cudnn_rnn_flatten_weight(
      weights, number("weight_stride0"), named("input").toTensor().size(-1), number("mode"),
      number("hidden_size"), number("proj_size"), number("num_layers"),
      named("batch_first").toBool(), named("bidirectional").toBool());
}

}  // namespace unimem
