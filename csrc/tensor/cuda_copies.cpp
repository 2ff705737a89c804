#include "tensor/cuda_copies.h"

#include <ATen/TensorIterator.h>
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <set>

#include "base/torch_internals.h"
#include "base/virtual_table.h"
#include "engines/native_results.h"
#include "mapping/locate.h"
#include "native/freeing.h"
#include "native/writes.h"
#include "residency/link.h"
#include "residency/residency.h"
#include "storage/addresses.h"
#include "storage/pinned.h"

namespace unimem {
namespace {

std::atomic<Engine*> cuda_engine{nullptr};
internals::CudaCopy stock_copy;

// Between two runs of the host's memory, cudaMemcpyAsync is synchronous. A kernel is not.
bool is_within_host_memory(const at::TensorBase& to, const at::TensorBase& from) {
  if (const Engine* engine = NativeResults::current_engine())
    return !residency::is_on(engine) && !running_capture;
  return native::is_on_hosts_bytes(*to.storage().unsafeGetStorageImpl()) ||
         native::is_on_hosts_bytes(*from.storage().unsafeGetStorageImpl());
}

// The driver refuses a copy whose host side crosses the edge of a registration, as that of an array
// does when we have registered a part of it. False if this one does not.
bool try_in_pieces(at::TensorIterator& copy) {
  const at::Tensor &to = copy.tensor(0), &from = copy.tensor(1);
  const ByteRange host =
      ByteRange::at(copy.data_ptr(to.is_cpu() ? 0 : 1), copy.numel() * to.itemsize());
  if (bytes_before_an_edge(*cuda_engine, host) == host.size()) return false;
  for (size_t done = 0, nbytes; done < host.size(); done += nbytes) {
    nbytes = bytes_before_an_edge(*cuda_engine, {host.begin + done, host.end});
    const auto piece_of = [&](const at::Tensor& whole) {
      return as_bytes(whole.storage(), whole.storage_offset() * whole.itemsize() + done, nbytes);
    };
    at::TensorIterator piece = at::TensorIteratorConfig()
                                   .add_owned_output(piece_of(to))
                                   .add_owned_const_input(piece_of(from))
                                   .check_all_same_device(false)
                                   .build();
    stock_copy.whole(piece, /*non_blocking=*/false);
  }
  if (to.is_conj() != from.is_conj()) to.conj_physical_();
  if (to.is_neg() != from.is_neg()) to.neg_();
  return true;
}

// Kernels find pinned memory at the host's address. False unless it is the target.
bool try_download_by_a_kernel(at::TensorIterator& copy) {
  const at::Tensor &to = copy.tensor(0), &from = copy.tensor(1);
  if (!to.is_cpu() || !is_from_pinned_allocator(*to.storage().unsafeGetStorageImpl())) return false;
  const size_t nbytes = copy.numel() * to.itemsize();
  const auto bytes_at = [&](void* address) {
    return as_bytes(borrowed(address, nbytes, from.device()), 0, nbytes);
  };
  at::TensorIterator bytes = at::TensorIteratorConfig()
                                 .add_owned_output(bytes_at(copy.data_ptr(0)))
                                 .add_owned_const_input(bytes_at(copy.data_ptr(1)))
                                 .build();
  stock_copy.by_a_kernel(bytes);
  at::getHostAllocator(c10::kCUDA)
      ->record_event(copy.data_ptr(0), to.storage().data_ptr().get_context(),
                     c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(from.device()));
  return true;
}

void copy_on_cuda(at::TensorIterator& copy, bool non_blocking) {
  const at::TensorBase &to = copy.tensor_base(0), &from = copy.tensor_base(1);
  if (open_captures > 0 && to.is_cpu() && non_blocking) export_while_it_lives(to.storage());
  const bool is_a_memcpy = to.dtype() == from.dtype() && copy.is_contiguous();
  if (cuda_engine && is_a_memcpy) {
    const bool crosses = to.is_cpu() != from.is_cpu();
    if (crosses && try_in_pieces(copy)) return;
    if (to.is_conj() == from.is_conj() && to.is_neg() == from.is_neg() &&
        to.scalar_type() != at::kFloat4_e2m1fn_x2 && stock_copy.by_a_kernel &&
        is_within_host_memory(to, from)) {
      if (to.device() == from.device()) return stock_copy.by_a_kernel(copy);
      if (non_blocking && try_download_by_a_kernel(copy)) return;
    }
    // To the program such bytes are pageable, and may be used again when the call returns.
    non_blocking = non_blocking && !(crosses && !NativeResults::is_for_ourselves() &&
                                     is_registered_by_us(copy.data_ptr(to.is_cpu() ? 0 : 1)));
  }
  stock_copy.whole(copy, non_blocking);
}

void replace_stub() {
  [[maybe_unused]] static const bool once =
      (stock_copy = internals::cuda_copy(), internals::set_cuda_copy(&copy_on_cuda), true);
}

// A capture that C++ starts shows only in the pinned allocator, which torch tells just before the
// driver. Those that Python starts have been noted by then.
using StreamFilter = std::function<bool(c10::Stream)>;
void (*stock_begin_pool)(at::HostAllocator*, c10::MempoolId_t, StreamFilter);
void (*stock_end_pool)(at::HostAllocator*, c10::MempoolId_t);
thread_local bool is_capture_noted = false;
auto& pools_of_cpps_captures = *new std::multiset<c10::MempoolId_t>();  // Guarded by Lock::Engine.

void begin_pool(at::HostAllocator* self, c10::MempoolId_t pool, StreamFilter filter) {
  if (!std::exchange(is_capture_noted, false)) {
    native::prepare_capture();
    const std::lock_guard lock(mutex_for(Lock::Engine));
    pools_of_cpps_captures.insert(pool);
  }
  stock_begin_pool(self, pool, std::move(filter));
}

void end_pool(at::HostAllocator* self, c10::MempoolId_t pool) {
  stock_end_pool(self, pool);
  std::unique_lock lock(mutex_for(Lock::Engine));
  if (pools_of_cpps_captures.extract(pool)) lock.unlock(), note_capture(c10::kCUDA, false);
}

}  // namespace

void take_part_in_cuda_copies(Engine& engine) {
  if (cuda_engine.exchange(&engine)) return;
  replace_stub();
  at::HostAllocator* pinned = at::getHostAllocator(c10::kCUDA);
  replace_virtual(pinned, slot_of(&at::HostAllocator::begin_allocate_to_pool), stock_begin_pool,
                  &begin_pool);
  replace_virtual(pinned, slot_of(&at::HostAllocator::end_allocate_to_pool), stock_end_pool,
                  &end_pool);
}

void note_capture(c10::DeviceType gpu, bool starts) {
  if (gpu == c10::kCUDA) replace_stub();
  if ((is_capture_noted = starts)) return native::prepare_capture();
  --open_captures;
  native::free_what_has_passed();
}

}  // namespace unimem
