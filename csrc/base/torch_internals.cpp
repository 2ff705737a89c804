#include "base/torch_internals.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/transformers/attention.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/variable.h>

#include "base/imports.h"

namespace at::native {
// torch exports it, and ships no header for it.
DECLARE_DISPATCH(Tensor (*)(const Tensor&, IntArrayRef), flatten_indices_stub)
}  // namespace at::native

namespace unimem::internals {
namespace {

// These members are private, but an explicit instantiation may name them.
const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& op);
c10::OperatorKernel* functor_in(const c10::KernelFunction& kernel);
std::array<void* c10::KernelFunction::*, 2> unboxed_members();

template <auto Definition, auto Boxed, auto Functor, auto WithInts, auto WithSymInts>
struct RevealKernels {
  friend const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& op) {
    return (op.*Definition)->op;
  }
  friend c10::OperatorKernel* functor_in(const c10::KernelFunction& kernel) {
    return ((kernel.*Boxed).*Functor).get();
  }
  friend std::array<void* c10::KernelFunction::*, 2> unboxed_members() {
    return {WithInts, WithSymInts};
  }
};
template struct RevealKernels<&c10::OperatorHandle::operatorDef_,
                              &c10::KernelFunction::boxed_kernel_func_, &c10::BoxedKernel::functor_,
                              &c10::KernelFunction::unboxed_kernel_func_,
                              &c10::KernelFunction::sym_unboxed_kernel_func_>;

// A torch that calls its unboxed functions in another way has to fail here.
struct SampleKernel : c10::OperatorKernel {
  bool operator()(double);
};
static_assert(std::is_same_v<decltype(c10::impl::wrap_kernel_functor_unboxed<SampleKernel>::call),
                             bool(c10::OperatorKernel*, c10::DispatchKeySet, double)>);

}  // namespace

torch::autograd::DifferentiableViewMeta* view_meta_of(const at::TensorBase& tensor) {
  return torch::autograd::impl::get_view_autograd_meta(tensor);
}

void record_as_copy(const at::Tensor& source, const at::Tensor& result) {
  using Node = torch::autograd::generated::ToCopyBackward0;
#if UNIMEM_TORCH_AT_LEAST(2, 13)
  const auto node = c10::make_intrusive<Node>();
#else
  const std::shared_ptr<Node> node(new Node(), torch::autograd::deleteNode);
#endif
  node->set_next_edges(torch::autograd::collect_next_edges(source));
  node->self_options = source.options();
  torch::autograd::set_history(result, node);
}

void share_version_counter(const at::Tensor& source, const at::Tensor& alias) {
  torch::autograd::impl::set_version_counter(alias, torch::autograd::impl::version_counter(source));
}

bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

void set_flatten_indices(at::Tensor (*kernel)(const at::Tensor&, c10::IntArrayRef)) {
  at::native::flatten_indices_stub.set_privateuse1_dispatch_ptr(kernel);
}

void set_attention_choice(at::native::fused_sdp_choice_fn choose) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
}

bool has_kernel_from_elsewhere(const c10::OperatorHandle& op, const char* ours) {
  return op.hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) &&
         op.dumpState().find(c10::str("\nPrivateUse1: registered at ", ours)) == std::string::npos;
}

const c10::KernelFunction& kernel_for(const c10::OperatorHandle& op, c10::DispatchKey key) {
  return entry_of(op).lookup(c10::DispatchKeySet(key));
}

UnboxedFunctions unboxed_functions_of(const c10::KernelFunction& kernel) {
  const auto [with_ints, with_symints] = unboxed_members();
  return {kernel.*with_ints, kernel.*with_symints};
}

void set_unboxed_functions(c10::KernelFunction& kernel, UnboxedFunctions functions) {
  const auto [with_ints, with_symints] = unboxed_members();
  kernel.*with_ints = functions.with_ints;
  kernel.*with_symints = functions.with_symints;
}

c10::OperatorKernel* functor_of(const c10::KernelFunction& kernel) {
  return functor_in(kernel);
}

bool rebind_has_out_of_tree_device(bool (*answer)()) {
  return rebind_import("libtorch_cpu.", "_ZN3c1033is_privateuse1_backend_registeredEv",
                       reinterpret_cast<void*>(answer));
}

bool rebind_device_parser(c10::Device* (*construct)(c10::Device*, const std::string&)) {
#ifdef __APPLE__
  const char* constructor =
      "_ZN3c106DeviceC1ERKNSt3__112basic_stringIcNS1_11char_traitsIcEENS1_9allocatorIcEEEE";
#else
  const char* constructor =
      "_ZN3c106DeviceC1ERKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";
#endif
  void* replacement = reinterpret_cast<void*>(construct);
  rebind_import("libtorch_cpu.", constructor, replacement);  // For TorchScript.
  return rebind_import("libtorch_python.", constructor, replacement);
}

}  // namespace unimem::internals
