// Computing mode: each CUDA kernel that has a CPU twin is replaced by that twin, run late.
//
// Like a GPU's, a kernel here checks shapes and allocates its results at once, and is given bare
// addresses, which it reads and writes only when the host waits. For the first half it is
// rehearsed on zeros. If its shapes or its errors depend on values, it waits, as it does on CUDA.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <cstring>
#include <map>

#include "base/library.h"
#include "bridge/arguments.h"
#include "machine.h"

namespace {

using c10::DispatchKey;
using torch::jit::Stack;
using unimem::change_tensors;
using unimem::visit_tensors;
using Storages = std::map<const void*, c10::Storage>;

void check(int error) {
  if (!error) return;
  const char* words = error == simulated::kAssert ? "device-side assert triggered"
                                                  : "an illegal or misaligned address";
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, error,
                              c10::str("CUDA error: ", words));
}

bool is_on_default_stream() {
  const c10::impl::VirtualGuardImpl cuda(c10::kCUDA);
  return cuda.getStream(cuda.getDevice()).id() == 0;
}

// Null unless the current stream is being captured. Any other is then the default one.
const void* capturing_stream() {
  return is_on_default_stream() ? nullptr : simulated::captured_stream();
}

void wait() {
  TORCH_CHECK(!capturing_stream(), "CUDA error: operation not permitted when stream is capturing");
  check(simulated::wait_until(simulated::submitted()));
}

// `like`'s elements in `bytes`. Its device is that of the storage.
at::Tensor over(const c10::Storage& bytes, const at::Tensor& like) {
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(
      c10::Storage(bytes),
      c10::DispatchKeySet(bytes.device().is_cpu() ? DispatchKey::CPU : DispatchKey::CUDA),
      like.dtype());
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      like.storage_offset());
  tensor._set_conj(like.is_conj());
  tensor._set_neg(like.is_neg());
  return tensor.is_inference() ? tensor : tensor.set_requires_grad(like.requires_grad());
}

// Gives each tensor on the GPU another storage. Equal tensors and equal storages stay so.
Stack with_storages(Stack stack, const std::function<c10::Storage(const c10::Storage&)>& make) {
  Storages storages;
  std::map<const void*, std::pair<at::Tensor, at::Tensor>> tensors;
  for (c10::IValue& value : stack) {
    change_tensors(value, [&](const at::Tensor& tensor) {
      if (!tensor.is_cuda()) return tensor;
      c10::Storage& bytes = storages[tensor.storage().unsafeGetStorageImpl()];
      if (!bytes) bytes = make(tensor.storage());
      auto& [key, twin] = tensors[tensor.unsafeGetTensorImpl()];
      if (!twin.defined()) key = tensor, twin = over(bytes, tensor);
      return twin;
    });
  }
  return stack;
}

c10::Storage bare(const c10::Storage& bytes) {
  return {{}, bytes.nbytes(), {const_cast<void*>(bytes.data()), bytes.device()}};
}

c10::Storage reached(const c10::Storage& bytes) {
  void* host = bytes.nbytes() ? simulated::reach(bytes.data(), bytes.nbytes()) : nullptr;
  check(host || bytes.nbytes() == 0 ? 0 : simulated::kIllegalAddress);
  return {{}, bytes.nbytes(), {host, c10::kCPU}, c10::GetDefaultCPUAllocator(), true};
}

c10::Storage zeros(const c10::Storage& bytes) {
  void* data = std::calloc(bytes.nbytes(), 1);
  return {
      {}, bytes.nbytes(), {data, data, &std::free, c10::kCPU}, c10::GetDefaultCPUAllocator(), true};
}

c10::Storage snapshot(const c10::Storage& bytes) {
  const c10::Storage copy = zeros(bytes);
  if (bytes.nbytes()) std::memcpy(copy.mutable_data(), reached(bytes).data(), bytes.nbytes());
  return copy;
}

// What a launch fixes: the op, the values that the host passed, and the random stream.
class Call {
 public:
  Call(const c10::OperatorHandle& op, Stack& arguments) : op_(op) {
    at::Generator generator = at::globalContext().defaultGenerator(c10::kCUDA);
    for (c10::IValue& argument : arguments) {
      if (argument.isDevice()) argument = c10::Device(c10::kCPU);
      if (argument.isGenerator()) generator = std::exchange(argument, {}).toGenerator();
      change_tensors(argument, [](const at::Tensor& tensor) {
        if (tensor.is_cuda()) return tensor;
        const at::Tensor copy = tensor.clone();
        if (tensor.unsafeGetTensorImpl()->is_wrapped_number())
          copy.unsafeGetTensorImpl()->set_wrapped_number(true);
        return copy;
      });
    }
    if (!op.hasTag(at::Tag::nondeterministic_seeded)) return;
    TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator");
    if ((is_captured_ = capturing_stream())) {
      seed_ = 0;
      return;
    }
    seed_ = c10::get_hash(generator.current_seed(), generator.get_offset());
    generator.set_offset(generator.get_offset() + 4);
  }

  std::string_view name() const { return op_.schema().name(); }

  Stack run_on_cpu(Stack stack) const {
    const c10::impl::ForceDispatchKeyGuard no_modes(c10::default_included_set,
                                                    c10::default_excluded_set);
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const at::Tensor state = seed_ ? generator.get_state() : at::Tensor();
    const auto restore = c10::make_scope_exit([&] {
      if (seed_) generator.set_state(state);
    });
    static std::atomic<uint64_t> replays{0};  // Each draws other numbers.
    if (seed_) generator.set_current_seed(is_captured_ ? ++replays : *seed_);
    const std::optional<at::ScalarType> narrow = widen_softmax(stack);
    op_.callBoxed(stack);
    if (narrow) stack[0] = stack[0].toTensor().to(*narrow);
    return stack;
  }

 private:
  // Only CUDA's softmax goes from half to float. Returns the dtype of its gradient.
  std::optional<at::ScalarType> widen_softmax(Stack& stack) const {
    const std::string_view name = op_.schema().name();
    if (name.ends_with("softmax") && stack.back().isBool() && stack.back().toBool()) {
      stack[0] = stack[0].toTensor().to(at::kFloat);
      stack.back() = false;
    }
    if (!name.ends_with("softmax_backward_data") || !stack.back().isInt()) return std::nullopt;
    return std::exchange(stack.back(), stack[0].toTensor().scalar_type()).toScalarType();
  }

  c10::OperatorHandle op_;
  std::optional<uint64_t> seed_;
  bool is_captured_ = false;
};

std::vector<at::Tensor> tensors_in(const Stack& stack) {
  std::vector<at::Tensor> found;
  for (const c10::IValue& value : stack) {
    visit_tensors(value, [&](const at::Tensor& tensor) { found.push_back(tensor); });
  }
  return found;
}

bool depends_on_values(const c10::OperatorHandle& op, const Stack& arguments) {
  const std::string_view name = op.schema().name();
  if (name == "aten::index") {
    const auto indices = tensors_in({arguments[1]});
    return std::any_of(indices.begin(), indices.end(),
                       [](const at::Tensor& index) { return index.itemsize() == 1; });
  }
  return op.hasTag(at::Tag::dynamic_output_shape) || op.hasTag(at::Tag::data_dependent_output) ||
         name.find("unique") != name.npos || name.find("_ctc_loss") != name.npos ||
         name.starts_with("aten::_nested") || name.ends_with("nms");
}

// Returns the operands as the kernel left them, and its results.
std::pair<Stack, Stack> rehearse(const c10::OperatorHandle& op, const Call& call,
                                 const Stack& arguments) {
  if (!depends_on_values(op, arguments)) {
    try {
      const Stack operands = with_storages(arguments, zeros);
      return {operands, call.run_on_cpu(operands)};
    } catch (const c10::Error&) {
      // Zeros may be to blame.
    }
  }
  wait();
  const Stack operands = with_storages(arguments, snapshot);
  return {operands, call.run_on_cpu(operands)};
}

// cuDNN and other libraries want 16 bytes. fused_kernels.py has that for attention.
void check_alignment(std::string_view name, const Stack& arguments) {
  const bool is_strict = name.find("convolution") != name.npos || !name.starts_with("aten::");
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
    const bool fits = !tensor.is_cuda() || address % (is_strict ? 16 : tensor.itemsize()) == 0;
    check(fits ? 0 : simulated::kMisalignedAddress);
  }
}

int run_late(const Call& call, const Stack& arguments, const Stack& results) try {
  check_alignment(call.name(), arguments);
  at::internal::lazy_init_num_threads();
  const c10::NoGradGuard no_grad;
  const Stack operands = with_storages(arguments, reached);
  const auto values = tensors_in(call.run_on_cpu(operands));
  const auto targets = tensors_in(with_storages(results, reached));
  for (size_t i = 0; i < targets.size(); ++i) {
    if (targets[i].numel() > 0 && targets[i].const_data_ptr() != values.at(i).const_data_ptr()) {
      TORCH_INTERNAL_ASSERT(targets[i].sizes() == values[i].sizes());
      targets[i].copy_(values[i]);
    }
  }
  return 0;
} catch (const c10::AcceleratorError& error) {
  return error.get_error_code();
} catch (const c10::Error& error) {
  std::fprintf(stderr, "Assertion failed on the simulated GPU: %s\n",
               error.what_without_backtrace());
  return simulated::kAssert;
}

// The least that crosses the link: each tensor once, and of a table only the rows that are looked
// up.
void count_bytes_used(std::string_view name, const Stack& arguments, const Stack& results) {
  std::vector<at::Tensor> tensors = tensors_in(arguments);
  const std::vector<at::Tensor> made = tensors_in(results);
  const bool looks_up =
      name == "aten::index_select" || name == "aten::index" || name == "aten::gather";
  tensors.insert(tensors.end(), made.begin(), made.end());
  std::set<const void*> seen;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.is_cuda() || !seen.insert(tensor.unsafeGetTensorImpl()).second) continue;
    const size_t nbytes = (looks_up && seen.size() == 1 ? made[0] : tensor).nbytes();
    simulated::count_use(tensor.storage().data(), std::min(nbytes, tensor.storage().nbytes()));
  }
}

void simulate(const c10::OperatorHandle& op, Stack* stack) {
  check(simulated::sticky_error());
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  const std::string_view name = op.schema().name();
  TORCH_CHECK_NOT_IMPLEMENTED(!(name.ends_with("mm") || name.ends_with("mm_")) ||
                                  name == "aten::_int_mm" ||
                                  !c10::isIntegralType(arguments[0].toTensor().scalar_type(), true),
                              "as on CUDA, a product of matrices is not implemented for integers");
  const Call call(op, arguments);
  auto [rehearsed, results] = rehearse(op, call, arguments);

  std::map<const void*, at::Tensor> operands;
  const auto real = tensors_in(arguments), twins = tensors_in(rehearsed);
  for (size_t i = 0; i < real.size(); ++i) {
    operands[twins[i].unsafeGetTensorImpl()] = real[i];
    if (real[i].sizes() == twins[i].sizes()) continue;
    real[i].resize_(twins[i].sizes()).as_strided_(twins[i].sizes(), twins[i].strides());
  }
  for (c10::IValue& value : results) {
    change_tensors(value, [&](const at::Tensor& result) {
      TORCH_CHECK_NOT_IMPLEMENTED(
          result.layout() == at::kStrided && !result.is_quantized() && !result.is_nested(),
          "the simulated GPU has only dense results");
      const at::Tensor& operand = operands[result.unsafeGetTensorImpl()];
      if (operand.defined()) return operand;
      const auto options = result.options().device(c10::kCUDA);
      const at::Tensor shape = result.is_non_overlapping_and_dense() ? result : result.contiguous();
      return at::empty_strided(shape.sizes(), shape.strides(), options);
    });
  }
  simulated::count(simulated::kKernels);
  count_bytes_used(name, arguments, results);
  if (!is_on_default_stream()) simulated::wait_for_other_streams();  // Its own may be among them.
  simulated::submit_on(capturing_stream(),
                       [call, in = with_storages(arguments, bare),
                        out = with_storages(results, bare)] { return run_late(call, in, out); });
  stack->insert(stack->end(), results.begin(), results.end());
}

// Between whole runs of bytes, a late copy reads the host's when it runs and not when it is queued.
bool try_late_copy(const at::Tensor& target, const at::Tensor& source) {
  const void *to = target.const_data_ptr(), *from = source.const_data_ptr();
  const simulated::Memory host = simulated::range_at(target.is_cuda() ? from : to).kind;
  if (target.is_cuda() == source.is_cuda() || host == simulated::Memory::Pageable ||
      target.dtype() != source.dtype() || target.sizes() != source.sizes() ||
      !target.is_contiguous() || !source.is_contiguous() || source.is_conj() || source.is_neg()) {
    return false;
  }
  const size_t size = target.nbytes();
  void* into = target.is_cuda() ? simulated::reach(to, size) : const_cast<void*>(to);
  if (source.is_cuda()) from = simulated::reach(from, size);
  check(into && from ? 0 : simulated::kIllegalAddress);
  const auto copies = [=] { return std::memmove(into, from, size), 0; };
  const c10::Stream stream = c10::impl::VirtualGuardImpl(c10::kCUDA).getStream({c10::kCUDA, 0});
  if (target.is_cuda() && stream.id() != 0 && host == simulated::Memory::Registered) {
    simulated::submit_upload_beside(size, [=] { return std::memset(into, 0xff, size), 0; }, copies);
  } else {
    simulated::submit(copies);
  }
  return true;
}

void copy(const c10::OperatorHandle& op, Stack* stack) {
  const Stack arguments(stack->end() - 3, stack->end());
  const at::Tensor &target = arguments[0].toTensor(), &source = arguments[1].toTensor();
  if (target.device() != source.device() && target.numel() > 0) {
    simulated::count_copy(target.storage().data(), source.storage().data(), target.nbytes());
  }
  if (arguments[2].toBool() && target.numel() > 0 && try_late_copy(target, source)) {
    return torch::jit::drop(*stack, 2);
  }
  if (target.is_cuda()) {
    simulate(op, stack);
    if (source.is_cpu() && !arguments[2].toBool()) wait();
    return;
  }
  wait();
  target.copy_(over(reached(source.storage()), source));
  torch::jit::drop(*stack, 2);
}

void refuse(const c10::OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, "the simulated GPU lacks ", op.schema().name());
}

// These launch no kernel, so torch's own code does.
bool stays(const c10::OperatorHandle& op) {
  const std::set<std::string> names = {"aten::empty",
                                       "aten::empty_strided",
                                       "aten::resize_",
                                       "aten::set_",
                                       "aten::is_set_to",
                                       "aten::record_stream",
                                       "aten::_local_scalar_dense",
                                       "aten::_fused_sdp_choice",
                                       "aten::_efficientzerotensor",
                                       "aten::_use_cudnn_ctc_loss",
                                       "aten::_use_miopen_ctc_loss"};
  const auto& returns = op.schema().returns();
  const bool view =
      !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
  return view || names.contains(op.schema().name());
}

void run_composite(const c10::OperatorHandle& op, Stack* stack) {
  op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
}

}  // namespace

// Another library's composite is preferred, since its CPU kernel may need Python's lock.
extern "C" void simulated_gpu_replace_kernels_of(const char* library) {
  using torch::CppFunction;
  const unimem::ReplacingKernels replacing;
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != library || !op->hasKernelForDispatchKey(DispatchKey::CUDA))
      continue;
    unimem::kernels_for(library, DispatchKey::CUDA)
        .impl(c10::toString(name).c_str(),
              op->hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd)
                  ? CppFunction::makeFromBoxedFunction<&run_composite>()
                  : CppFunction::makeFromBoxedFunction<&simulate>());
  }
}

extern "C" void simulated_gpu_replace_kernels() {
  using torch::CppFunction;
  const unimem::ReplacingKernels replacing;
  torch::Library& kernels = unimem::kernels_for("aten", DispatchKey::CUDA);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "aten" || stays(*op)) continue;
    const auto has = [&](DispatchKey key) { return op->hasKernelForDispatchKey(key); };
    if (!has(DispatchKey::CUDA)) continue;
    const bool twin = has(DispatchKey::CPU) || has(DispatchKey::CompositeExplicitAutograd);
    kernels.impl(c10::toString(name).c_str(), twin ? CppFunction::makeFromBoxedFunction<&simulate>()
                                                   : CppFunction::makeFromBoxedFunction<&refuse>());
  }
  // These composites launch past the dispatcher.
  for (const char* name : {"convolution", "ldexp.Tensor", "ldexp.out", "ldexp_"}) {
    kernels.impl(name, CppFunction::makeFromBoxedFunction<&simulate>());
  }
  kernels.impl("copy_", CppFunction::makeFromBoxedFunction<&copy>());
}
