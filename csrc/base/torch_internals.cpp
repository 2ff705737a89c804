#include "base/torch_internals.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorIterator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/Copy.h>
#include <ATen/native/transformers/attention.h>
#include <dlfcn.h>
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

// The member is private, but an explicit instantiation may name it.
const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& op);

template <auto Definition>
struct RevealEntry {
  friend const c10::impl::OperatorEntry& entry_of(const c10::OperatorHandle& op) {
    return (op.*Definition)->op;
  }
};
template struct RevealEntry<&c10::OperatorHandle::operatorDef_>;

}  // namespace

void rebind_cow_writes([[maybe_unused]] bool (*hook)(c10::StorageImpl&)) {
#if !UNIMEM_TORCH_AT_LEAST(2, 13)
  static bool (*const ours)(c10::StorageImpl&) = hook;
  // It is read at run time. A constant would be one more import, and be rebound with the others.
  const volatile auto before_rebinding = &c10::impl::cow::materialize_cow_storage;
  static const auto torchs = before_rebinding;
  const auto both = +[](c10::StorageImpl& storage) {
    if (!ours(storage)) torchs(storage);
  };
  TORCH_CHECK(
      rebind_import("/", "_ZN3c104impl3cow23materialize_cow_storageERNS_11StorageImplE",
                    reinterpret_cast<void*>(both)),
      "unimem cannot watch for writes in this build of torch. Install torch 2.13 or later.");
#endif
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

bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

CudaCopy cuda_copy() {
  void* whole =
      reinterpret_cast<at::native::DispatchStubImpl&>(at::native::copy_stub).cuda_dispatch_ptr;
  Dl_info home;
  void* library = dladdr(whole, &home) ? dlopen(home.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : nullptr;
  void* kernel = dlsym(library, "_ZN2at6native23direct_copy_kernel_cudaERNS_18TensorIteratorBaseE");
  return {reinterpret_cast<at::native::copy_fn>(whole),
          reinterpret_cast<decltype(CudaCopy::by_a_kernel)>(kernel)};
}

void set_cuda_copy(at::native::copy_fn copy) {
  at::native::copy_stub.set_cuda_dispatch_ptr(copy);
}

void set_flatten_indices(at::Tensor (*kernel)(const at::Tensor&, c10::IntArrayRef)) {
  at::native::flatten_indices_stub.set_privateuse1_dispatch_ptr(kernel);
}

void set_attention_choice(at::native::fused_sdp_choice_fn choose) {
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(choose);
}

const void* device_kernel_of(const c10::OperatorHandle& op) {
  constexpr auto key = c10::DispatchKey::PrivateUse1;
  return op.hasKernelForDispatchKey(key) ? &entry_of(op).kernelForDispatchKey(key) : nullptr;
}

std::function<void()> add_kernel_in_listener(const c10::OperatorHandle& op, c10::DispatchKey key,
                                             c10::KernelFunction kernel) {
  auto& entry = const_cast<c10::impl::OperatorEntry&>(entry_of(op));
  const c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const auto place = entry.registerKernel(dispatcher, key, std::move(kernel), std::nullopt, nullptr,
                                          "registered by torch_unimem");
  return [&entry, &dispatcher, key, place] { entry.deregisterKernel_(dispatcher, key, place); };
}

void set_skipped(const c10::OperatorHandle& op, c10::DispatchKey key, bool is_skipped) {
  const_cast<c10::DispatchKeyExtractor&>(entry_of(op).dispatchKeyExtractor())
      .setOperatorHasFallthroughForKey(key, is_skipped);
}

bool rebind_storage_aliasing(bool (*answer)(const c10::Storage&, const c10::Storage&)) {
  static const auto ours = answer;
  const auto both = +[](const c10::Storage& a, const c10::Storage& b) {
    return c10::isSharedStorageAlias(a, b) || (a && b && ours(a, b));
  };
  return rebind_import("libtorch_cpu.", "_ZN3c1020isSharedStorageAliasERKNS_7StorageES2_",
                       reinterpret_cast<void*>(both));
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
