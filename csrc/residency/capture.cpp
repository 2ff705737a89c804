#include "residency/capture.h"

#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include "engines/engine.h"
#include "engines/native_results.h"
#include "ordering/queue.h"
#include "ordering/side_work.h"
#include "residency/residency.h"
#include "storage/exposure.h"

namespace unimem {
namespace {

thread_local Capture* capture_of_this_thread = nullptr;
std::atomic<uint64_t> captures{0};

void leave_capture() {
  capture_of_this_thread = nullptr;
  capturing_stream = nullptr;
  running_capture = 0;
  --possible_captures;
}

bool stays_on_the_host(c10::StorageImpl& storage) {
  const Ownership lock;
  return !is_on_gpu(storage) && has_given_address(lock, storage) &&
         !watch_sharers(lock, storage).host_reads;
}

void require_its_block(bool has_it) {
  TORCH_CHECK(
      has_it,
      "A CUDA graph needs its tensors in the GPU's memory, and one cannot go there: the GPU "
      "has no room, as for a model that is streaming, or the host shares the tensor through "
      "share() or numpy(). Run this step without a graph, or give it a clone().");
}

}  // namespace

Capture::Capture(Engine* engine, c10::Stream stream)
    : engine(engine && engine->device() == stream.device() ? engine : nullptr),
      stream(stream),
      number_(++captures) {
  join_side_work();
  queue::synchronize();
  ++possible_captures;
  capture_of_this_thread = this;
  capturing_stream = &this->stream;
  running_capture = number_;
}

Capture::~Capture() {
  if (capture_of_this_thread == this) leave_capture();
}

// Until now the results were not held, so that the graph could use their bytes again.
void Capture::end() {
  if (capture_of_this_thread != this) return;
  const auto leave = c10::make_scope_exit(&leave_capture);
  join_side_work();
  for (const Ownership lock; GpuBlock& block : gpu_blocks.listed) {
    if (block.born_in_capture != number_ || !block.owner || known_.contains(&block)) continue;
    hold(lock, block);
  }
  known_.clear();
}

// The graphs that use one result share a hold on it.
void Capture::hold(const Ownership&, GpuBlock& block) {
  auto hold = block.graphs_hold.lock();
  if (!hold) hold = std::make_shared<std::optional<BlockRef>>(BlockRef::reclaim_copy(&block));
  if (block.is_in_graphs_pool) block.graphs_hold = hold;
  held_.push_back({std::move(hold), *block.owner});
}

Capture* Capture::current() {
  return capture_of_this_thread;
}

void Capture::hold_operands(Engine& given, Uses& uses, std::span<Location> locations) {
  if (&given != engine) refuse_in_capture("An op on another engine than the capturing GPU's");
  has_our_kernels_ = true;
  for (size_t i = 0; i < locations.size(); ++i) {
    c10::StorageImpl& storage = *uses.list[i].storage;
    if (!storage.data() || storage.nbytes() == 0) continue;
    if (stays_on_the_host(storage)) {
      in_place_.try_emplace(&storage, another_reference(storage));
      continue;
    }
    if (!is_on_gpu(storage)) residency::move_for_good(given, storage, /*into=*/{});
    const Ownership lock;
    GpuBlock* block = block_of(storage);
    require_its_block(block);
    locations[i].block = BlockRef::reclaim_copy(block);
    const bool is_result = block->born_in_capture == number_ && block->is_in_graphs_pool;
    if (!is_result && known_.insert(block).second) hold(lock, *block);
  }
}

c10::DataPtr Capture::allocate(size_t nbytes, c10::Device device, c10::Device tag) {
  if (!engine) refuse_in_capture("A tensor of another engine than the capturing GPU's");
  const NativeResults not_a_kernels = NativeResults::for_ourselves();
  const c10::StreamGuard capturing(stream);
  auto block =
      c10::make_intrusive<GpuBlock>(*engine, engine->allocator()->allocate(nbytes), nbytes, true);
  block->is_in_graphs_pool = true;
  return pointer_to(std::move(block), device, tag);
}

void Capture::replay(c10::function_ref<void()> launch) {
  if (!has_our_kernels_) return launch();
  join_side_work();
  for (const auto& [hold, owner] : held_) {
    const auto storage = owner.lock();
    if (!storage || !*hold) continue;
    const BlockRef& block = **hold;
    // A tensor that has been resized has left the graph, as on the stock device.
    if (block_of(*storage) == block.get() || storage->nbytes() != block->nbytes) continue;
    residency::move_for_good(*engine, *storage, block);
    require_its_block(block_of(*storage) == block.get());
  }
  const queue::Launch queueing(*engine);
  engine->on_its_stream(launch);
}

}  // namespace unimem
