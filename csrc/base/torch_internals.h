// Every use of what torch keeps private, and every difference between the versions that we build
// against. A new release of torch is a change here, and in torch_unimem/torch_internals.py.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>
#include <c10/util/intrusive_ptr.h>
#include <torch/version.h>

#include <memory>

#define UNIMEM_TORCH_AT_LEAST(major, minor) \
  (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace at {
class Tensor;
class TensorBase;
}  // namespace at

namespace c10 {
class KernelFunction;
class OperatorHandle;
struct OperatorKernel;
}  // namespace c10

namespace torch::autograd {
struct DifferentiableViewMeta;
}

// What torch's copy_generic_tensor_metadata does, but for the device, in a third of its
// instructions. Only a friend reaches the bit fields, and TensorImpl names this template as one. A
// newer torch may have more fields, and is left to its own function.
#if !UNIMEM_TORCH_AT_LEAST(2, 17)
template <>
class c10::C10_TensorImpl_Size_Check_Dummy_Class<0, 0, 0, 0, 0, 0, 0, 0> {
 public:
  static bool try_copy_shape(const TensorImpl& from, TensorImpl& to) {
    if (from.extra_meta_ || to.extra_meta_) return false;
    to.is_contiguous_ = from.is_contiguous_;
    to.is_channels_last_ = from.is_channels_last_;
    to.is_channels_last_contiguous_ = from.is_channels_last_contiguous_;
    to.is_channels_last_3d_ = from.is_channels_last_3d_;
    to.is_channels_last_3d_contiguous_ = from.is_channels_last_3d_contiguous_;
    to.is_non_overlapping_and_dense_ = from.is_non_overlapping_and_dense_;
    to.is_wrapped_number_ = from.is_wrapped_number_;
    to.reserved_ = from.reserved_;
    to.data_type_ = from.data_type_;
    to.numel_ = from.numel_;
    to.storage_offset_ = from.storage_offset_;
    to.sizes_and_strides_ = from.sizes_and_strides_;
    return true;
  }
};
#endif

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

// Copy-on-write.

using c10::impl::cow::cow_deleter;
using c10::impl::cow::has_simple_data_ptr;
using c10::impl::cow::lazy_clone_storage;

// From 2.13 a storage has a hook that runs before a write. Before, torch looks at the deleter.
using Materializer = void (*)(c10::StorageImpl*);

constexpr bool kHasMaterializers = UNIMEM_TORCH_AT_LEAST(2, 13);

#if UNIMEM_TORCH_AT_LEAST(2, 13)
inline bool lacks_materializer(const c10::StorageImpl& storage) {
  return !storage.has_materializer();
}
inline void set_materializer(c10::StorageImpl& storage, Materializer hook) {
  storage.clear_materializer();
  if (hook) storage.set_materializer(hook);
}
inline void torchs_materializer(c10::StorageImpl& storage) {
  c10::impl::cow::materialize_cow(&storage);
}
#else
inline bool lacks_materializer(const c10::StorageImpl&) {
  return false;
}
inline void set_materializer(c10::StorageImpl&, Materializer) {}
inline void torchs_materializer(c10::StorageImpl& storage) {
  c10::impl::cow::materialize_cow_storage(storage);
}
#endif

// Whether no other storage holds these copy-on-write bytes.
#if UNIMEM_TORCH_AT_LEAST(2, 16)
inline bool is_last_cow_holder(const c10::DataPtr& bytes) {
  return static_cast<c10::impl::cow::COWReference*>(bytes.get_context())->ctx->is_unique();
}
#else
// The count is private, but an explicit instantiation may name it.
using CowContext = c10::impl::cow::COWDeleterContext;
namespace {
int64_t holders_of(const CowContext& context);
template <auto Count>
struct RevealCount {
  friend int64_t holders_of(const CowContext& context) { return context.*Count; }
};
template struct RevealCount<&CowContext::refcount_>;

[[maybe_unused]] bool is_last_cow_holder(const c10::DataPtr& bytes) {
  return holders_of(*static_cast<const CowContext*>(bytes.get_context())) == 1;
}
}  // namespace
#endif

// Tensors.

// Reaches the protected parts of TensorImpl that torch's own shallow copies use.
struct TensorFields : c10::TensorImpl {
  using c10::TensorImpl::copy_generic_tensor_metadata;

  using Friend = c10::C10_TensorImpl_Size_Check_Dummy_Class<0, 0, 0, 0, 0, 0, 0, 0>;

  // For two plain dense tensors. set_tag() has to follow.
  static void copy_shape(const c10::TensorImpl& from, c10::TensorImpl& to) {
#if !UNIMEM_TORCH_AT_LEAST(2, 17)
    if (Friend::try_copy_shape(from, to)) return;
#endif
    copy_generic_tensor_metadata(&from, &to);
  }

  static void set_dtype(c10::TensorImpl& impl, caffe2::TypeMeta dtype) {
    impl.*(&TensorFields::data_type_) = dtype;
  }

  static void set_tag(c10::TensorImpl& impl, c10::Device device, c10::DispatchKeySet keys) {
    impl.*(&TensorFields::device_opt_) = device;
    impl.*(&TensorFields::key_set_) = keys;
  }
};

// Python's object for a tensor holds one reference to it, and lives as long as any other does.
template <typename Tensor>
bool has_python_object(const Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() != nullptr;
}

// Whether a Python variable, or anything else in Python, still refers to that object.
template <typename Tensor>
bool is_reachable_from_python(const Tensor& tensor) {
  return has_python_object(tensor) &&
         !tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference();
}

// Autograd.

// Before 2.14, native_group_norm's derivative makes its operands contiguous on other devices.
constexpr bool kOnlyCpuGroupNormKeepsLayout = !UNIMEM_TORCH_AT_LEAST(2, 14);

// Null unless autograd knows the tensor as a view.
torch::autograd::DifferentiableViewMeta* view_meta_of(const at::TensorBase& tensor);

// The fields of that, and of its ViewInfo. Templates spare the lower folders autograd's headers.
auto& is_view_of(auto& meta) {
  return meta.is_view_;
}
auto& base_of(auto& info) {
  return info.base_;
}
auto& replay_of(auto& info) {
  return info.view_fn_;
}
auto& reverse_replay_of(auto& info) {
  return info.rev_view_fn_;
}

// Gives `result` the history that `_to_copy` of `source` would have.
void record_as_copy(const at::Tensor& source, const at::Tensor& result);

void share_version_counter(const at::Tensor& source, const at::Tensor& alias);
bool has_saved_tensor_hooks();

// Dispatch and devices.

// The one key above autograd that torch leaves free for a mode.
constexpr c10::DispatchKey kFreeModeKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

// torch calls these two past the dispatcher.
void set_flatten_indices(at::Tensor (*kernel)(const at::Tensor&, c10::IntArrayRef));
void set_attention_choice(int64_t (*choose)(const at::Tensor&, const at::Tensor&, const at::Tensor&,
                                            const std::optional<at::Tensor>&, double, bool,
                                            std::optional<double>, bool));

// See Note [Two calls are rebound]. Each is false if torch's call cannot be reached. `construct`
// stands for c10::Device's constructor, which on Apple's ABI returns the object.
bool rebind_has_out_of_tree_device(bool (*answer)());
bool rebind_device_parser(c10::Device* (*construct)(c10::Device* place, const std::string& text));

// Kineto's ResourceInfo, which has a constructor before torch 2.13.
template <typename Info>
Info lane_row(int64_t lane, int64_t row, const char* name) {
  if constexpr (std::is_aggregate_v<Info>) {
    return Info{.id = row, .sortIndex = row, .deviceId = lane, .name = name};
  } else {
    return Info(lane, row, row, name);
  }
}

// Whether the op's kernel for the device is in force, and was registered from another file than
// `ours`.
bool has_kernel_from_elsewhere(const c10::OperatorHandle& op, const char* ours);

// The entry of the op's dispatch table for `key`, which has a kernel. Later registrations change it
// in place.
const c10::KernelFunction& kernel_for(const c10::OperatorHandle& op, c10::DispatchKey key);

// A kernel's unboxed functions take its functor, the dispatch keys and then the op's arguments.
// Either may be null.
struct UnboxedFunctions {
  void* with_ints;
  void* with_symints;
};
UnboxedFunctions unboxed_functions_of(const c10::KernelFunction& kernel);
void set_unboxed_functions(c10::KernelFunction& kernel, UnboxedFunctions functions);
c10::OperatorKernel* functor_of(const c10::KernelFunction& kernel);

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
