#include "bridge/chunks.h"

#include <ATen/native/ForeachUtils.h>

#include "bridge/arguments.h"
#include "residency/budget.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

constexpr size_t kChunkIsOneIn = 32;  // Of the GPU's room.

// The bytes at each position of the lists. Empty if those differ in length.
std::vector<size_t> bytes_by_position(Arguments arguments) {
  std::vector<size_t> bytes;
  for (const c10::IValue& argument : arguments) {
    if (!argument.isList() || argument.toListRef().empty()) continue;
    const auto list = argument.toListRef();
    if (!bytes.empty() && bytes.size() != list.size()) return {};
    bytes.resize(list.size());
    for (size_t i = 0; i < list.size(); ++i)
      visit_tensors(list[i],
                    [&](const at::Tensor& operand) { bytes[i] += payload_bytes(operand); });
  }
  return bytes;
}

// Whether the op would refuse the whole call, and a chunk only after the others have been written.
bool is_refused_whole(const c10::FunctionSchema& schema, Arguments arguments, size_t length) {
  const bool is_fused = schema.name().starts_with("aten::_fused_");
  std::vector<at::Tensor> first_list;
  for (size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    if (name == "scalars" && arguments[i].isTensor() &&
        arguments[i].toTensor().sizes() != at::IntArrayRef(static_cast<int64_t>(length)))
      return true;
    if (!is_fused || !arguments[i].isTensorList() || arguments[i].toListRef().empty()) continue;
    const std::vector<at::Tensor> list = arguments[i].toTensorVector();
    if (first_list.empty()) first_list = list;
    const auto is_taken = [&](const at::Tensor& one) {
      return one.scalar_type() == list[0].scalar_type() && one.is_non_overlapping_and_dense();
    };
    if (!std::ranges::all_of(list, is_taken) ||
        (name != "state_steps" &&
         !at::native::_check_tensors_share_sizes_and_strides({first_list, list})))
      return true;
  }
  return false;
}

c10::IValue piece_of(const c10::Argument& parameter, const c10::IValue& whole, size_t first,
                     size_t last) {
  if (whole.isTensor() && parameter.name() == "scalars")
    return whole.toTensor().slice(0, first, last);
  if (!whole.isList() || whole.toListRef().empty()) return whole;
  c10::impl::GenericList piece(whole.toList().elementType());
  for (const c10::IValue& element : whole.toListRef().slice(first, last - first))
    piece.push_back(element);
  return piece;
}

}  // namespace

bool try_in_chunks(Engine& engine, const c10::FunctionSchema& schema, torch::jit::Stack& stack,
                   c10::function_ref<void(torch::jit::Stack&)> run) {
  const Arguments arguments = torch::jit::last(stack, schema.arguments().size());
  const std::vector<size_t> bytes = bytes_by_position(arguments);
  const size_t total = std::reduce(bytes.begin(), bytes.end()),
               most = budget::limit(engine) / kChunkIsOneIn;
  if (total <= most || budget::does_all_fit(engine, schema.returns().empty() ? 0 : total))
    return false;
  if (is_refused_whole(schema, arguments, bytes.size())) return false;

  torch::jit::Stack results;
  for (size_t first = 0, last; first < bytes.size(); first = last) {
    size_t taken = bytes[first];
    for (last = first + 1; last < bytes.size() && (taken += bytes[last]) <= most;) ++last;
    torch::jit::Stack piece;
    for (size_t i = 0; i < arguments.size(); ++i)
      piece.push_back(piece_of(schema.arguments()[i], arguments[i], first, last));
    run(piece);
    for (size_t i = 0; first > 0 && i < piece.size(); ++i)
      results[i].toList().append(piece[i].toList());
    if (first == 0) results = std::move(piece);
  }
  torch::jit::drop(stack, arguments.size());
  stack.insert(stack.end(), results.begin(), results.end());
  return true;
}

}  // namespace unimem
