#include "pool/allocators.h"

#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/CPUAllocator.h>

#include "base/flags.h"
#include "base/pending.h"
#include "pool/devices.h"
#include "pool/pages.h"
#include "pool/pool.h"

namespace unimem {
namespace {

constexpr c10::DeviceIndex kNoScope = -1;
thread_local c10::DeviceIndex result_device = kNoScope;

c10::DataPtr from_pool(c10::DeviceIndex heap, size_t nbytes, c10::Device device) {
  void* data = pool::allocate(heap, nbytes);
  return {data, data, &pool::free, device};
}

// See Note [Freed bytes may still be in use].
c10::DataPtr from_pool_for_host(c10::DeviceIndex heap, size_t nbytes) {
  void* data = pool::allocate(heap, nbytes, /*for_host=*/true);
  c10::DataPtr bytes(data, data, &pool::free, c10::kCPU);
  if (bytes) pending::wait_for(heap == pool::kPinned ? pool::last_pinned_free.load() : UINT64_MAX);
  return bytes;
}

class PoolAllocator final : public c10::Allocator {
 public:
  explicit PoolAllocator(c10::DeviceIndex index) : index_(index) {}

  c10::DataPtr allocate(size_t nbytes) override {
    flags::note_use();
    return from_pool(index_, nbytes, {kUnimem, index_});
  }
  c10::DeleterFnPtr raw_deleter() const override { return &pool::free; }
  void copy_data(void* dest, const void* src, size_t count) const override {
    default_copy_data(dest, src, count);
  }

 private:
  const c10::DeviceIndex index_;
};

class PinnedAllocator final : public at::HostAllocator {
 public:
  bool record_event(void*, void*, c10::Stream) override { return true; }
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}

  void empty_cache() override {
    pool::empty_cache();
    for (const c10::DeviceType gpu : {c10::kCUDA, c10::kXPU}) {  // Pinning is passed on to these.
      if (at::HostAllocator* pinned = at::getHostAllocator(gpu)) pinned->empty_cache();
    }
  }

  c10::DataPtr allocate(size_t nbytes) override {
    return from_pool_for_host(pool::kPinned, nbytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &pool::free; }
  void copy_data(void* dest, const void* src, size_t count) const override {
    default_copy_data(dest, src, count);
  }
};

class PageAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    void* data = std::aligned_alloc(base_page_size(), round_up(nbytes, base_page_size()));
    TORCH_CHECK_WITH(OutOfMemoryError, data, "unimem is out of memory. It tried to allocate ",
                     nbytes, " bytes outside its pool. Free some tensors.");
    return {data, data, &std::free, c10::kCPU};
  }
  void copy_data(void* dest, const void* src, size_t count) const override {
    default_copy_data(dest, src, count);
  }
};

class HostAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    if (result_device == kNoScope) return allocate_outside_pool(nbytes);
    return from_pool_for_host(result_device, nbytes);
  }
  // The pool's cache gives way to the CPU's tensors.
  c10::DataPtr allocate_outside_pool(size_t nbytes) {
    if (nbytes < kMiB || !flags::in_use) return stock_->allocate(nbytes);
    pool::make_room_for_host(nbytes);
    try {
      return stock_->allocate(nbytes);
    } catch (const c10::Error&) {
      pool::empty_cache();
      return stock_->allocate(nbytes);
    }
  }
  // oneDNN keeps bare pointers, and may free one in another scope than it was allocated in.
  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      if (!pool::try_free(data)) instance().stock_->raw_deallocate(data);
    };
  }
  bool is_simple_data_ptr(const c10::DataPtr& data_ptr) const override {
    return data_ptr.get() == data_ptr.get_context() || stock_->is_simple_data_ptr(data_ptr);
  }
  void copy_data(void* dest, const void* src, size_t count) const override {
    stock_->copy_data(dest, src, count);
  }

  static HostAllocator& instance() {
    static auto* const allocator = new HostAllocator();
    return *allocator;
  }

 private:
  c10::Allocator* const stock_ = c10::GetCPUAllocator();
};

}  // namespace

c10::Allocator* device_allocator(c10::DeviceIndex index) {
  static const auto* const allocators = [] {
    auto* all = new std::vector<c10::Allocator*>();
    for (c10::DeviceIndex i = 0; i < device_count(); ++i) all->push_back(new PoolAllocator(i));
    return all;
  }();
  return (*allocators)[index];
}

c10::Allocator* pinned_allocator() {
  static auto* const allocator = new PinnedAllocator();
  return allocator;
}

c10::Allocator* page_allocator() {
  static PageAllocator allocator;
  return &allocator;
}

c10::Allocator* host_allocator() {
  return &HostAllocator::instance();
}

c10::Allocator* allocator_for(c10::Device device) {
  return device.is_cpu() ? host_allocator() : device_allocator(device.index());
}

c10::DataPtr allocate_on(c10::Device device, size_t nbytes) {
  return device.is_cpu() ? HostAllocator::instance().allocate_outside_pool(nbytes)
                         : device_allocator(device.index())->allocate(nbytes);
}

void register_allocators() {
  device_allocator(0);  // See Note [Statics are made before any fork].
  c10::SetCPUAllocator(host_allocator());
  at::setHostAllocator(kUnimem, static_cast<PinnedAllocator*>(pinned_allocator()));
}

bool ResultScope::is_active() {
  return result_device != kNoScope;
}

ResultScope::ResultScope(c10::Device device)
    : device_(result_device, device.type() == kUnimem ? device.index() : kNoScope) {}

}  // namespace unimem
