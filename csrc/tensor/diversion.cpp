#include "tensor/diversion.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "base/virtual_table.h"
#include "engines/native_results.h"
#include "engines/registry.h"
#include "mapping/locate.h"
#include "mapping/pinned_at_fork.h"
#include "native/writes.h"
#include "pool/allocators.h"
#include "pool/pool.h"
#include "residency/budget.h"
#include "residency/capture.h"
#include "residency/eviction.h"
#include "residency/gathering.h"
#include "residency/residency.h"
#include "tensor/cuda_copies.h"

namespace unimem {
namespace {

// CUDA's allocator starts its own functions with these two.
struct WithRawAllocations : c10::DeviceAllocator {
  virtual void* raw_alloc(size_t nbytes) = 0;
  virtual void* raw_alloc_with_stream(size_t nbytes, void* stream) = 0;
};

// A build of torch has one kind of GPU with such an allocator.
std::atomic<Engine*> diverted_engine{nullptr};
c10::DataPtr (*stock_allocate)(c10::Allocator*, size_t);
void (*stock_record_stream)(c10::Allocator*, const c10::DataPtr&, c10::Stream);
void* (*stock_raw_allocations[2])(c10::Allocator*, size_t, void*);

// For the program's native tensors, and for other libraries.
template <typename Allocate>
auto allocate_for_others(size_t nbytes, const Allocate& allocate) {
  budget::note_other_allocation();
  bool has_given_way = false;
  for (size_t wanted = nbytes; gpu_blocks.replica_bytes + gpu_blocks.free_in_slabs > 0; wanted *= 2)
    try {
      const budget::WithoutLoggedWarnings quiet;
      auto bytes = allocate();
      if (has_given_way) budget::lower_limit(*diverted_engine, gpu_blocks.held_bytes());
      return bytes;
    } catch (const c10::OutOfMemoryError&) {
      if (!gathering::give_way(*diverted_engine, wanted)) break;
      has_given_way = true;
    }
  return allocate();
}

template <size_t kWhich>
void* allocate_raw(c10::Allocator* self, size_t nbytes, void* stream) {
  return allocate_for_others(nbytes,
                             [&] { return stock_raw_allocations[kWhich](self, nbytes, stream); });
}

void free_kernels_block(void* block) {
  for (NativeResults* scope = NativeResults::current(); scope; scope = scope->outer) {
    if (std::ranges::count(scope->used_on_side_streams, block) == 0) continue;
    scope->held_back.emplace_back(block, block, &pool::free, c10::kCPU);
    return;
  }
  pool::free(block);
}

// Empty if it has to be torch's own.
c10::DataPtr allocate_result(NativeResults& scope, size_t nbytes) {
  Engine& engine = *scope.engine;
  if (Capture* capture = Capture::current())
    return capture->allocate(nbytes, scope.device, engine.device());
  // Our blocks are used again in the order of the engine's stream.
  if (!engine.is_its_stream_current()) return {};
  const Scoped directly(scope.allocate_on_its_stream, stock_allocate);
  if (residency::is_on(&engine) && scope.most_to_evict_for != SIZE_MAX) {
    BlockRef block = nbytes > scope.most_to_evict_for ? eviction::block_if_it_fits(engine, nbytes)
                                                      : eviction::allocate_block(engine, nbytes);
    TORCH_CHECK_WITH(OutOfMemoryError, block, "The GPU has no room for ", nbytes, " bytes.");
    return pointer_to(std::move(block), scope.device, engine.device());
  }
  if (residency::is_on(&engine)) {
    if (auto bytes = residency::allocate(engine, nbytes, scope.device, engine.device()))
      return bytes;
  }
  c10::DataPtr block = device_allocator(scope.device.index())->allocate(nbytes);
  const auto found = locate_in_pool(engine, block.get());
  if (!found) return {};
  return {found->handle, block.release_context(), &free_kernels_block, engine.device()};
}

c10::DataPtr allocate_diverted(c10::Allocator* self, size_t nbytes) {
  const auto stock = [&] { return stock_allocate(self, nbytes); };
  if (nbytes == 0 || NativeResults::is_for_ourselves()) return stock();
  if (const Engine* engine = NativeResults::current_engine();
      engine && engine->allocator() == self) {
    if (c10::DataPtr bytes = allocate_result(*NativeResults::current(), nbytes)) return bytes;
  }
  return allocate_for_others(nbytes, stock);
}

// torch's returns in silence for any deleter but its own. An operand's alias has none.
void record_stream_diverted(c10::Allocator* self, const c10::DataPtr& bytes, c10::Stream stream) {
  if (!bytes || bytes.get_deleter() == self->raw_deleter())
    return stock_record_stream(self, bytes, stream);
  if (native::note_stream(bytes, stream)) return;
  NativeResults* scope = NativeResults::current();
  if (!scope || !scope->engine) return stock_record_stream(self, bytes, stream);
  if (std::ranges::count(scope->side_streams, stream) == 0) scope->side_streams.push_back(stream);
  if (void* block = pool_address(bytes)) scope->used_on_side_streams.push_back(block);
  if (auto* block = bytes.cast_context<GpuBlock>(&release_block))
    scope->held_back.push_back(
        pointer_to(BlockRef::reclaim_copy(block), scope->device, bytes.device()));
}

// CUDA's allocator has a recordStream for its own type of stream, to which the general one
// forwards. Only its header has that slot, so we see which slot of a dummy gets the call.
size_t slot_of_record_stream(Engine& engine) {
  static size_t called;
  const size_t general = called = slot_of(&c10::DeviceAllocator::recordStream);
  if (!engine.device().is_cuda()) return general;
  constexpr size_t kMostSlots = 96;  // CUDA's allocator has about 50.
  const auto probes = []<size_t... kSlots>(std::index_sequence<kSlots...>) {
    return std::array{+[] { called = kSlots; }...};
  }(std::make_index_sequence<kMostSlots>());
  const void* dummy = probes.data();
  reinterpret_cast<decltype(stock_record_stream)>(virtual_table_of(engine.allocator())[general])(
      reinterpret_cast<c10::Allocator*>(&dummy), {},
      c10::Stream(c10::Stream::DEFAULT, engine.device()));
  return called;
}

}  // namespace

void divert_allocator(Engine& engine) {
  if (engine.keeps_results() || diverted_engine.exchange(&engine)) return;
  c10::Allocator* allocator = engine.allocator();
  replace_virtual(allocator, slot_of(&c10::Allocator::allocate), stock_allocate,
                  &allocate_diverted);
  if (!engine.device().is_cuda()) return;
  replace_virtual(allocator, slot_of(&WithRawAllocations::raw_alloc), stock_raw_allocations[0],
                  &allocate_raw<0>);
  replace_virtual(allocator, slot_of(&WithRawAllocations::raw_alloc_with_stream),
                  stock_raw_allocations[1], &allocate_raw<1>);
}

Engine* open_gpu(c10::Device gpu) {
  Engine* engine = gpu_kind(gpu.type()).open(gpu.index());
  if (!engine->keeps_results() && !stock_record_stream) {
    replace_virtual(engine->allocator(), slot_of_record_stream(*engine), stock_record_stream,
                    &record_stream_diverted);
  }
  if (!gpu.is_cuda()) return engine;
  take_part_in_cuda_copies(*engine);
  if (!engine->mapper().rules().sees_all_memory) keep_pinned_tensors_from_children();
  return engine;
}

void* pool_address(const c10::DataPtr& native) {
  return native.get_deleter() == &free_kernels_block ? native.get_context() : nullptr;
}

}  // namespace unimem
