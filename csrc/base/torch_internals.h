// Every use of what torch keeps private, and every difference between the versions that we build
// against. A new release of torch is a change here, and in torch_unimem/_base/torch_internals.py.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/version.h>

#include <functional>
#include <memory>

#define UNIMEM_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace at {
class Tensor;
struct TensorIterator;
struct TensorIteratorBase;
}  // namespace at

namespace c10 {
class KernelFunction;
class OperatorHandle;
}  // namespace c10

namespace unimem::internals {

// Each translation unit has its own copy of this table, which every dispatch reads.
// See Note [Statics are made before any fork].
[[maybe_unused]] static const auto& dispatch_table_offsets = c10::offsetsAndMasks();

// Storages.

// The storage's pointer, with no hook run and no copy made.
inline c10::DataPtr& pointer_of(c10::StorageImpl& storage) {
  return storage._mutable_data_ptr_no_checks();
}

// What a weak reference points at, dead or alive. Taking a strong one can take the GIL.
inline c10::StorageImpl* target_of(const c10::weak_intrusive_ptr<c10::StorageImpl>& storage) {
  return storage._unsafe_get_target();
}

inline c10::weak_intrusive_ptr<c10::StorageImpl> weak_reference_to(c10::StorageImpl& storage) {
  using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;
  return Weak::reclaim(c10::raw::intrusive_ptr::make_weak(&storage));
}

// The references of tensors and of C++ code, without that of Python's object for the storage.
inline size_t references_to(c10::StorageImpl& storage) {
  return c10::raw::intrusive_ptr::use_count(&storage) -
         (storage.pyobj_slot()->load_pyobj() != nullptr);
}

// These change who owns a storage's bytes while other threads use them. Writers hold
// Lock::Ownership.
using DeleterContext = std::unique_ptr<void, c10::DeleterFnPtr>;

// The storage's own context, in place: move_context() only casts.
inline DeleterContext& context_of(c10::StorageImpl& storage) {
  DeleterContext&& context = pointer_of(storage).move_context();
  return context;
}

// Other threads may be computing on the storage, so its data pointer is left alone, and the
// deleter, which deleter_of() reads without the lock, is published last.
inline void replace_context(c10::StorageImpl& storage, void* context, c10::DeleterFnPtr deleter) {
  DeleterContext& slot = context_of(storage);
  static_cast<void>(slot.release());
  slot.reset(context);
  __atomic_store_n(&slot.get_deleter(), deleter, __ATOMIC_RELEASE);
}

// Assigning a DataPtr would write the deleter too. The address is its first member.
inline void replace_address(c10::StorageImpl& storage, void* address) {
  void*& slot = *reinterpret_cast<void**>(&pointer_of(storage));
  TORCH_INTERNAL_ASSERT(slot == storage.data());
  slot = address;
}

inline c10::DeleterFnPtr deleter_of(c10::StorageImpl& storage) {
  return __atomic_load_n(&context_of(storage).get_deleter(), __ATOMIC_ACQUIRE);
}

// Writes.

using c10::impl::cow::cow_deleter;
using CowContext = c10::impl::cow::COWDeleterContext;

// From 2.13 a storage has a hook that runs before a write. Before, torch looks at the deleter.
using Materializer = void (*)(c10::StorageImpl*);

constexpr bool kHasMaterializers = UNIMEM_TORCH_AT_LEAST(2, 13);

#if UNIMEM_TORCH_AT_LEAST(2, 13)
inline bool has_materializer(const c10::StorageImpl& storage) {
  return storage.has_materializer();
}
inline void set_materializer(c10::StorageImpl& storage, Materializer hook) {
  if (storage.has_materializer()) storage.clear_materializer();
  if (hook) storage.set_materializer(hook);
}
inline void free_cow_context(void*) {}
#else
inline bool has_materializer(const c10::StorageImpl&) {
  return false;
}
inline void set_materializer(c10::StorageImpl&, Materializer) {}
// For one with a single holder. What it wraps is not freed.
inline void free_cow_context(void* context) {
  auto last = static_cast<CowContext*>(context)->decrement_refcount();
  static_cast<void>(std::get<CowContext::LastReference>(last).release());
}
#endif

// Has a write to a storage with cow_deleter go through `hook`, and then through torch's own code
// if that returns false. Only for a torch without materializers.
void rebind_cow_writes(bool (*hook)(c10::StorageImpl&));

// Tensors.

// Reaches the protected parts of TensorImpl that torch's own shallow copies use.
struct TensorFields : c10::TensorImpl {
  using c10::TensorImpl::copy_generic_tensor_metadata;

  static void set_dtype(c10::TensorImpl& impl, caffe2::TypeMeta dtype) {
    impl.*(&TensorFields::data_type_) = dtype;
  }

  static void set_keys(c10::TensorImpl& impl, c10::DispatchKeySet keys) {
    impl.*(&TensorFields::key_set_) = keys;
  }

  static void set_tag(c10::TensorImpl& impl, c10::Device device, c10::DispatchKeySet keys) {
    impl.*(&TensorFields::device_opt_) = device;
    set_keys(impl, keys);
  }
};

// Later versions of torch have no named tensors.
bool has_names(const auto& tensor) {
  if constexpr (requires { tensor.has_names(); }) return tensor.has_names();
  return false;
}

// Autograd.

// Before 2.14, native_group_norm's derivative makes its operands contiguous on other devices.
constexpr bool kOnlyCpuGroupNormKeepsLayout = !UNIMEM_TORCH_AT_LEAST(2, 14);

constexpr bool kMpsListsItsDtypes = UNIMEM_TORCH_AT_LEAST(2, 13);
constexpr bool kCanQueryMpsStream = UNIMEM_TORCH_AT_LEAST(2, 16);

// A guard for a device whose streams are all in one order.
struct GuardWithOneQueue : c10::impl::DeviceGuardImplInterface {
#if UNIMEM_TORCH_AT_LEAST(2, 16)
  void waitStream(const c10::Stream&, const c10::Stream&) const final {}
#endif
};

// Gives `result` the history that `_to_copy` of `source` would have.
void record_as_copy(const at::Tensor& source, const at::Tensor& result);

bool has_saved_tensor_hooks();

// What autograd expects of the gradient that goes along an edge.
auto& metadata_of(const auto& edge) {
  return edge.function->mutable_input_metadata(edge.input_nr);
}

// Dispatch and devices.

// The two keys above autograd that torch leaves free.
constexpr c10::DispatchKey kDisguiseKey = c10::DispatchKey::TESTING_ONLY_GenericMode;
constexpr c10::DispatchKey kDrawingKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

// What copy_ calls when either side is on a CUDA device. Kernels make such copies too, past the
// bridge.
struct CudaCopy {
  void (*whole)(at::TensorIterator& copy, bool non_blocking);
  void (*by_a_kernel)(at::TensorIteratorBase& copy);  // It calls no memcpy, and may be null.
};
CudaCopy cuda_copy();
void set_cuda_copy(decltype(CudaCopy::whole) copy);

// For the error with which torch.cuda.set_sync_debug_mode() refuses a wait. It has no type.
inline bool is_a_refused_wait(const std::exception& error) {
  return std::string_view(error.what()).starts_with("called a synchronizing");
}

// torch calls these two past the dispatcher.
void set_flatten_indices(at::Tensor (*kernel)(const at::Tensor&, c10::IntArrayRef));
void set_attention_choice(int64_t (*choose)(const at::Tensor&, const at::Tensor&, const at::Tensor&,
                                            const std::optional<at::Tensor>&, double, bool,
                                            std::optional<double>, bool));

// See Note [Some calls are rebound]. Each is false if torch's call cannot be reached. `construct`
// stands for c10::Device's constructor, which on Apple's ABI returns the object.
bool rebind_has_out_of_tree_device(bool (*answer)());
bool rebind_device_parser(c10::Device* (*construct)(c10::Device* place, const std::string& text));
// `answer` is asked about two storages that torch does not itself know as aliases.
bool rebind_storage_aliasing(bool (*answer)(const c10::Storage&, const c10::Storage&));

// Kineto's ResourceInfo, which has a constructor before torch 2.13.
template <typename Info>
Info lane_row(int64_t lane, int64_t row, const char* name) {
  if constexpr (std::is_aggregate_v<Info>) {
    return Info{.id = row, .sortIndex = row, .deviceId = lane, .name = name};
  } else {
    return Info(lane, row, row, name);
  }
}

// Tells the op's latest kernel for the device from any other. Null if it has none.
const void* device_kernel_of(const c10::OperatorHandle& op);

// For a listener, which holds the dispatcher's lock. Returns what removes the kernel.
std::function<void()> add_kernel_in_listener(const c10::OperatorHandle& op, c10::DispatchKey key,
                                             c10::KernelFunction kernel);
// Says whether calls of the op pass over its kernel for that key.
void set_skipped(const c10::OperatorHandle& op, c10::DispatchKey key, bool is_skipped);

// The value 1 asks for timing in every version, whether as a name of its own or as a bit.
template <typename EventFlag>
bool wants_timing(EventFlag flag) {
  return static_cast<int>(flag) & 1;
}

template <typename EventFlag>
EventFlag event_flag(bool timed) {
  return static_cast<EventFlag>(timed ? 1 : 0);
}

}  // namespace unimem::internals
