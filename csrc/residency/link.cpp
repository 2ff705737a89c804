#include "residency/link.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include "base/audit.h"
#include "base/pending.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "storage/doors.h"

namespace unimem {
namespace {

void copy_bytes(Engine& engine, const c10::Storage& to, const c10::Storage& from, bool non_blocking,
                c10::Event* after = nullptr) {
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  const UnseenOps unseen;
  const NativeResults not_a_kernels = NativeResults::for_ourselves();
  torch::jit::Stack stack{as_bytes(to, 0, to.nbytes()), as_bytes(from, 0, to.nbytes()),
                          non_blocking};
  const c10::DispatchKeySet keys(engine.key());
  after ? engine.launch_beside(*after, copy, keys, &stack) : engine.launch(copy, keys, &stack);
}

}  // namespace

at::Tensor as_bytes(const c10::Storage& storage, size_t offset, size_t nbytes) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(at::kByte, at::kStrided, storage.device()));
  auto bytes = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys,
                                                        caffe2::TypeMeta::Make<uint8_t>());
  bytes.unsafeGetTensorImpl()->set_sizes_contiguous({static_cast<int64_t>(nbytes)});
  bytes.unsafeGetTensorImpl()->set_storage_offset(static_cast<int64_t>(offset));
  return bytes;
}

c10::Storage borrowed(const void* data, size_t nbytes, c10::Device device) {
  return {c10::Storage::use_byte_size_t(), nbytes, c10::DataPtr(const_cast<void*>(data), device)};
}

void upload(const void* from, const GpuBlock& to, size_t nbytes, c10::Event* after) {
  const queue::Launch launch(to.engine);
  copy_bytes(to.engine, borrowed(to.native.get(), nbytes, to.engine.device()),
             borrowed(from, nbytes, c10::kCPU), /*non_blocking=*/true, after);
}

c10::Storage eager_copy(const c10::Storage& source, c10::Device device) {
  const size_t nbytes = source.nbytes();
  const c10::Storage copy({}, nbytes, allocate_on(device, nbytes), allocator_for(device), true);
  Uses reading(source, Intent::Read);
  begin_uses(reading);
  if (const GpuBlock* block = block_of(*source.unsafeGetStorageImpl())) {
    download_now(*block, copy.mutable_data(), nbytes);
    audit::note_crossing(audit::Crossing::CopyToHost, nbytes);
    return copy;
  }
  refuse_in_capture("An op on the CPU");
  pending::wait();
  if (nbytes > 0) std::memcpy(copy.mutable_data(), source.data(), nbytes);
  return copy;
}

void download_now(const GpuBlock& from, void* to, size_t nbytes) {
  Engine& engine = from.engine;
  TORCH_CHECK(!queue::is_forked_from_gpu(),
              "This unimem tensor was only in the GPU's memory, which a forked child cannot reach. "
              "Before the fork, move it with .cpu() or call share_memory_(). Or use the \"spawn\" "
              "start method.");
  refuse_in_capture("A copy between the host and the device");
  void* const source = from.address();
  queue::wait_until(engine, queue::position(), [&] {
    copy_bytes(engine, borrowed(to, nbytes, c10::kCPU), borrowed(source, nbytes, engine.device()),
               /*non_blocking=*/false);
  });
  TORCH_CHECK(
      !queue::is_lost(engine),
      "This unimem tensor was only in the GPU's memory, and its values were lost when the "
      "GPU's engine failed. Compute or load it again. With placement=\"host\", every tensor "
      "outlives such a failure.");
}

}  // namespace unimem
