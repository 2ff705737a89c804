#include "residency/link.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/StreamGuard.h>

#include <map>

#include "base/audit.h"
#include "base/pending.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/queue.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "storage/doors.h"
#include "storage/ranking.h"

namespace unimem {
namespace {

// On the current stream, or else on the engine's.
void copy_bytes(Engine& engine, const c10::Storage& to, const c10::Storage& from, bool non_blocking,
                bool on_current_stream = false) {
  static const auto copy = c10::Dispatcher::singleton().findSchemaOrThrow("aten::copy_", "");
  const UnseenOps unseen;
  const NativeResults not_a_kernels = NativeResults::for_ourselves();
  torch::jit::Stack stack{as_bytes(to, 0, to.nbytes()), as_bytes(from, 0, to.nbytes()),
                          non_blocking};
  const c10::DispatchKeySet keys(engine.key());
  on_current_stream ? copy.redispatchBoxed(keys, &stack) : engine.launch(copy, keys, &stack);
}

// An older one is taken for the oldest of these.
constexpr size_t kMostMarks = 64;
auto& marks =
    *new std::map<uint64_t, std::shared_ptr<c10::Event>>();  // Guarded by Lock::Ownership.
std::atomic<uint64_t> marks_numbered{1}, mark_after_pinned_heap{0};

// Returns its end. It waits for nothing if the `mark` is zero.
c10::Event start_beside(Engine& engine, const c10::Storage& to, const c10::Storage& from,
                        uint64_t mark) {
  const c10::Stream second = *engine.second_stream();
  Ownership lock;
  const auto found = marks.lower_bound(mark);
  const std::shared_ptr<c10::Event> left = found == marks.end() ? nullptr : found->second;
  lock.unlock();
  if (mark > 0) left ? left->block(second) : engine.record(/*timed=*/false)->block(second);
  const c10::StreamGuard on_second_stream(second);
  copy_bytes(engine, to, from, /*non_blocking=*/true, /*on_current_stream=*/true);
  c10::Event done(second.device_type());
  done.record(second);
  return done;
}

void copy_beside(Engine& engine, const c10::Storage& to, const c10::Storage& from, uint64_t mark) {
  const queue::Launch launch(engine);
  if (!engine.second_stream()) return copy_bytes(engine, to, from, /*non_blocking=*/true);
  const c10::Event done = start_beside(engine, to, from, mark);
  done.block(*engine.stream());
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

uint64_t next_mark() {
  return marks_numbered;
}

uint64_t number_mark(const Ownership&) {
  return marks_numbered++;
}

void leave_mark(Engine& engine, uint64_t mark) {
  std::optional<c10::Event> event = engine.record(/*timed=*/false);
  if (!event) return;
  auto newest = std::make_shared<c10::Event>(std::move(*event));  // The oldest dies after the lock.
  const Ownership lock;
  marks[mark] = std::move(newest);
  if (marks.size() > kMostMarks) newest = std::move(marks.extract(marks.begin()).mapped());
}

void rank_all_that_are_idle(const Ownership& lock) {
  ranking::catch_up(lock, next_mark(), /*thoroughly=*/true);
}

void note_use_of_pinned_heap(const Ownership&) {
  mark_after_pinned_heap = next_mark();
}

void upload(const void* from, GpuBlock& to, size_t nbytes) {
  const queue::Launch launch(to.engine);
  copy_bytes(to.engine, borrowed(to.native.get(), nbytes, to.engine.device()),
             borrowed(from, nbytes, c10::kCPU), /*non_blocking=*/true);
  const Ownership lock;
  to.mark = UINT64_MAX, note_use_of_pinned_heap(lock);
}

void upload_beside(const void* from, GpuBlock& to, size_t nbytes) {
  copy_beside(to.engine, borrowed(to.native.get(), nbytes, to.engine.device()),
              borrowed(from, nbytes, c10::kCPU), to.mark);
  const Ownership lock;
  to.mark = UINT64_MAX;
}

c10::Event start_upload(const void* from, const GpuBlock& to, size_t nbytes) {
  const queue::Launch launch(to.engine);
  return start_beside(to.engine, borrowed(to.native.get(), nbytes, to.engine.device()),
                      borrowed(from, nbytes, c10::kCPU), to.mark);
}

void move_beside(const GpuBlock& from, const GpuBlock& to) {
  const c10::Device gpu = to.engine.device();
  copy_beside(to.engine, borrowed(to.address(), from.nbytes, gpu),
              borrowed(from.address(), from.nbytes, gpu), std::max(from.mark, to.mark));
}

void download_beside(const GpuBlock& from, void* to) {
  copy_beside(from.engine, borrowed(to, from.nbytes, c10::kCPU),
              borrowed(from.address(), from.nbytes, from.engine.device()),
              std::max(from.mark, mark_after_pinned_heap.load()));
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
