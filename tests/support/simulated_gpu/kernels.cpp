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
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>

#include <cstring>
#include <map>

#include "base/library.h"
#include "bridge/arguments.h"
#include "graphs.h"
#include "launches.h"
#include "machine.h"

namespace {

using c10::DispatchKey;
using torch::jit::Stack;
using unimem::change_tensors;
using unimem::visit_tensors;
using Storages = std::map<const void*, c10::Storage>;

void check(int error) {
  if (!error) return;
  throw c10::AcceleratorError({__func__, __FILE__, __LINE__}, error,
                              c10::str("CUDA error: ", cudaGetErrorString(cudaError_t(error))));
}

cudaStream_t current_stream() {
  return c10::cuda::getCurrentCUDAStream().stream();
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
    if ((is_captured_ = simulated::is_capturing(current_stream()))) {
      seed_ = 0;
      return;
    }
    seed_ = c10::get_hash(generator.current_seed(), generator.get_offset());
    generator.set_offset(generator.get_offset() + 4);
  }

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
  c10::cuda::stream_synchronize(current_stream());
  const Stack operands = with_storages(arguments, snapshot);
  return {operands, call.run_on_cpu(operands)};
}

// torch's allocator aligns every storage, and libraries fault where one is off 16 bytes.
void check_alignment(const Stack& arguments) {
  for (const at::Tensor& tensor : tensors_in(arguments)) {
    const auto address = reinterpret_cast<uintptr_t>(tensor.storage().data());
    check(tensor.is_cuda() && address % 16 != 0 ? simulated::kMisalignedAddress : 0);
  }
}

int run_late(const Call& call, const Stack& arguments, const Stack& results) try {
  check_alignment(arguments);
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

simulated::Job late_job(const c10::OperatorHandle& op, const Call& call, const Stack& arguments,
                        const Stack& results) {
  simulated::Job job{[call, in = with_storages(arguments, bare),
                      out = with_storages(results, bare)] { return run_late(call, in, out); }};
  const auto note = [&](const c10::IValue& value, bool writes) {
    visit_tensors(value, [&](const at::Tensor& tensor) {
      if (tensor.is_cuda())
        job.touches.push_back({tensor.storage().data(), tensor.storage().nbytes(), writes});
    });
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    const c10::AliasInfo* alias = op.schema().arguments()[i].alias_info();
    note(arguments[i], alias && alias->isWrite());
  }
  for (const c10::IValue& result : results) note(result, true);
  count_bytes_used(op.schema().name(), arguments, results);
  return job;
}

// As torch does with cuDNN's plans: it asks for much, and halves that at each refusal.
c10::DataPtr scratch_for(const c10::OperatorHandle& op, const Stack& arguments) {
  if (!simulated::is_hopper() || !op.schema().name().starts_with("aten::convolution")) return {};
  const char* mebibytes = std::getenv("SIMULATED_GPU_SCRATCH_MIB");
  size_t size = mebibytes ? std::stoul(mebibytes) << 20 : arguments[0].toTensor().nbytes();
  for (;; size /= 2) try {
      c10::DataPtr scratch = c10::cuda::CUDACachingAllocator::get()->allocate(size);
      simulated::count(simulated::kScratch, size);
      if (scratch) simulated::count_use(scratch.get(), size);
      return scratch;
    } catch (const c10::OutOfMemoryError&) {
      cudaGetLastError();
    }
}

// Counting mode's stand-in for a library's kernel, with results of the right shapes.
void count_only(const c10::OperatorHandle& op, Stack* stack) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  const Stack arguments = torch::jit::pop(*stack, op.schema().arguments().size());
  Stack results = arguments;
  for (c10::IValue& value : results) {
    change_tensors(value, [](const at::Tensor& tensor) {
      return at::empty_strided(tensor.sizes(), tensor.strides(),
                               tensor.options().device(c10::kMeta));
    });
  }
  op.callBoxed(results);
  for (c10::IValue& value : results) {
    change_tensors(value, [](const at::Tensor& shape) {
      return at::empty_strided(shape.sizes(), shape.strides(), shape.options().device(c10::kCUDA));
    });
  }
  const c10::DataPtr scratch = scratch_for(op, arguments);
  check(simulated::launch(current_stream(), simulated::kernel_named(op.schema().name()), {}));
  stack->insert(stack->end(), results.begin(), results.end());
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
  const c10::DataPtr scratch = scratch_for(op, arguments);
  check(simulated::launch(current_stream(), simulated::kernel_named(std::string(name)),
                          late_job(op, call, arguments, results)));
  stack->insert(stack->end(), results.begin(), results.end());
}

// torch's own code runs, with its memcpys, temporaries and events. Only its kernel is stood in for.
void copy(const c10::OperatorHandle& op, Stack* stack) {
  Stack arguments(stack->end() - 3, stack->end());
  const auto outer = simulated::exchange_stand_in([&] {
    if (const at::Tensor to = arguments[0].toTensor();
        to.is_cpu()) {  // The kernel has its address.
      const c10::Device gpu = arguments[1].toTensor().device();
      const c10::Storage bytes({}, to.storage().nbytes(),
                               c10::DataPtr(const_cast<void*>(to.storage().data()), gpu));
      arguments[0] = over(bytes, to);
    }
    const Call call(op, arguments);
    return late_job(op, call, arguments, {arguments[0]});
  });
  const auto restore = c10::make_scope_exit([&] { simulated::exchange_stand_in(outer); });
  op.callBoxedForDispatchKey(DispatchKey::CompositeExplicitAutograd, *stack);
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

// Counting mode calls this only where it has cuDNN.
extern "C" void simulated_gpu_replace_kernels() {
  using torch::CppFunction;
  const unimem::ReplacingKernels replacing;
  torch::Library& kernels = unimem::kernels_for("aten", DispatchKey::CUDA);
  if (!simulated::computes()) {
    for (const char* name : {"convolution", "convolution_backward"})
      kernels.impl(name, CppFunction::makeFromBoxedFunction<&count_only>());
    return;
  }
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
