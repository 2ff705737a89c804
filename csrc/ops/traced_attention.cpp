#include "ops/traced_attention.h"

#include <ATen/ops/_fused_sdp_choice_ops.h>
#include <ATen/ops/_scaled_dot_product_flash_attention.h>
#include <ATen/ops/pad.h>

#include "base/flags.h"
#include "engines/engine.h"
#include "move/retag.h"
#include "ordering/queue.h"

namespace unimem {

at::Tensor shape_on(const Engine& engine, const at::Tensor& traced) {
  const c10::InferenceMode with_autograd(false);
  const c10::Storage no_bytes({}, 0, c10::DataPtr(nullptr, engine.device()));
  auto twin = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(no_bytes), c10::DispatchKeySet(engine.key()), traced.dtype());
  twin.unsafeGetTensorImpl()->set_sizes_and_strides(traced.sym_sizes(), traced.sym_strides(),
                                                    traced.sym_storage_offset());
  return twin.set_requires_grad(traced.requires_grad());
}

std::optional<at::SDPBackend> gpus_choice_when_traced(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
    const std::optional<at::Tensor>& mask, double dropout_p, bool is_causal,
    std::optional<double> scale, bool enable_gqa) {
  const Engine* engine = queue::active_engine();
  if (!engine || !engine->has_own_routes() || engine->device().is_mps() || !is_being_traced() ||
      !query.key_set().has(c10::DispatchKey::Python) || query.is_nested() ||
      (dropout_p > 0 && flags::random == Random::Cpu)) {
    return std::nullopt;
  }
  const auto native_mask =
      mask && mask->defined() ? std::optional(shape_on(*engine, *mask)) : std::nullopt;
  return static_cast<at::SDPBackend>(at::_ops::_fused_sdp_choice::redispatch(
      c10::DispatchKeySet(engine->key()), shape_on(*engine, query), shape_on(*engine, key),
      shape_on(*engine, value), native_mask, dropout_p, is_causal, scale, enable_gqa));
}

bool try_traced_flash_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (std::string_view(op.schema().name()) != "aten::scaled_dot_product_attention") return false;
  const auto given = torch::jit::last(*stack, op.schema().arguments().size());
  const at::Tensor &query = given[0].toTensor(), &key = given[1].toTensor(),
                   &value = given[2].toTensor();
  const double dropout_p = given[4].toDouble();
  std::optional<double> scale = given[6].toOptional<double>();
  if (gpus_choice_when_traced(query, key, value, given[3].toOptional<at::Tensor>(), dropout_p,
                              given[5].toBool(), scale,
                              given[7].toBool()) != at::SDPBackend::flash_attention) {
    return false;
  }
  // The kernel takes heads whose width is a multiple of 8.
  const int64_t width = query.sym_size(-1).guard_int(__FILE__, __LINE__), padding = -width & 7;
  const auto padded = [&](const at::Tensor& heads) {
    return padding ? at::pad(heads, {0, padding}) : heads;
  };
  at::Tensor result = std::get<0>(at::_scaled_dot_product_flash_attention(
      padded(query), padded(key), padded(value), dropout_p, given[5].toBool(),
      /*return_debug_mask=*/false, scale.value_or(1 / std::sqrt(static_cast<double>(width)))));
  torch::jit::drop(*stack, given.size());
  stack->emplace_back(padding ? result.slice(-1, 0, width) : result);
  return true;
}

}  // namespace unimem
