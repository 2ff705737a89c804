// The ops that touch no bytes, and so have no need of the bridge.
#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/resize_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>

#include "bridge/bridge.h"
#include "ops/register.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "residency/residency.h"
#include "storage/doors.h"
#include "tensor/parts.h"

namespace unimem {
namespace {

using std::optional;

constexpr c10::DispatchKeySet kDenseKeys(c10::DispatchKey::PrivateUse1);

class ResultAllocator final : public c10::Allocator {
 public:
  explicit ResultAllocator(c10::Device device) : device_(device) {}

  c10::DataPtr allocate(size_t nbytes) override {
    return residency::allocate_result(device_, nbytes);
  }
  void copy_data(void*, const void*, size_t) const override {}

 private:
  const c10::Device device_;
};

at::Tensor born(optional<c10::Device> asked, optional<bool> pin_memory,
                c10::function_ref<at::TensorBase(c10::Allocator*)> make) {
  TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::Device device = resolve_device(asked ? asked->index() : -1);
  ResultAllocator allocator(device);
  at::Tensor tensor = make(&allocator);
  storage_of(tensor).unsafeGetStorageImpl()->set_allocator(allocator_for(device));
  note_owner(storage_of(tensor));
  return tensor;
}

at::Tensor filled_if_deterministic(at::Tensor tensor) {
  const at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms() && context.deterministicFillUninitializedMemory()) {
    at::native::fill_empty_deterministic_(tensor);
  }
  return tensor;
}

at::Tensor empty(at::IntArrayRef size, optional<at::ScalarType> dtype, optional<at::Layout>,
                 optional<c10::Device> device, optional<bool> pin_memory,
                 optional<at::MemoryFormat> format) {
  return filled_if_deterministic(born(device, pin_memory, [&](c10::Allocator* allocator) {
    return at::detail::empty_generic(size, allocator, kDenseKeys, c10::dtype_or_default(dtype),
                                     format);
  }));
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride,
                         optional<at::ScalarType> dtype, optional<at::Layout>,
                         optional<c10::Device> device, optional<bool> pin_memory) {
  return filled_if_deterministic(born(device, pin_memory, [&](c10::Allocator* allocator) {
    return at::detail::empty_strided_generic(size, stride, allocator, kDenseKeys,
                                             c10::dtype_or_default(dtype));
  }));
}

// Whether the storage is, or could be made, large enough without touching any bytes.
bool make_room(const at::Tensor& self, at::IntArrayRef size) {
  const c10::Storage& bytes = storage_of(self);
  if (at::globalContext().deterministicAlgorithms()) return false;
  // torch leaves a tensor half resized if it refuses the shape, and the bridge does not.
  if (extent_of(size) + self.storage_offset() > 0x1p56) return false;
  const size_t nbytes =
      at::detail::computeStorageNbytesContiguous(size, self.itemsize(), self.storage_offset());
  if (nbytes <= bytes.nbytes() || c10::multiply_integers(size) == 0) return true;
  if (bytes.data() || !bytes.resizable()) return false;
  replace_bytes(bytes, residency::allocate_result(bytes.device(), nbytes), nbytes,
                /*expected=*/nullptr);
  note_owner(bytes);
  return nbytes <= bytes.nbytes();
}

// Composites resize their `out`, which mostly is empty or has the size already.
struct Resize {
  const at::Tensor& operator()(c10::DispatchKeySet keys, const at::Tensor& self,
                               at::IntArrayRef size, optional<at::MemoryFormat> format) const {
    if (!format) {
      const bool same = self.sizes() == size;
      if (same && !is_half_resized(self)) return self;
      if (!same && make_room(self, size)) return at::native::resize_(self, size, format);
    }
    torch::jit::Stack stack = {self, size, format};
    bridge(op, keys, &stack);
    return self;
  }

  const c10::OperatorHandle op =
      c10::Dispatcher::singleton().findSchemaOrThrow("aten::resize_", "");
};

// All streams share one queue, so a block is never reused ahead of another stream's work.
void record_stream(at::Tensor&, c10::Stream) {}

}  // namespace

void register_factories_and_views() {
  auto& kernels = kernels_for("aten", c10::DispatchKey::PrivateUse1);
  kernels.impl("empty.memory_format", TORCH_FN(empty));
  kernels.impl("empty_strided", TORCH_FN(empty_strided));
  kernels.impl("resize_", Resize());
  kernels.impl("record_stream", TORCH_FN(record_stream));
  kernels.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  kernels.impl("view", TORCH_FN(at::native::view));
  kernels.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  kernels.impl("unfold", TORCH_FN(at::native::unfold));
  kernels.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  kernels.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
  // torch's fallback for conjugated and negated views corrupts the heap if an op returns nothing.
  const ReplacingKernels replacing;
  for (const auto key : {c10::DispatchKey::Conjugate, c10::DispatchKey::Negative})
    kernels_for("aten", key).impl("record_stream", torch::CppFunction::makeFallthrough());
}

}  // namespace unimem
