// What torch.accelerator asks about the device's memory: the pool's, and that of a GPU engine.
#include <c10/core/CachingDeviceAllocator.h>

#include "mapping/locate.h"
#include "ordering/queue.h"
#include "ordering/side_work.h"
#include "pool/allocators.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "pool/system_memory.h"
#include "residency/budget.h"
#include "residency/residency.h"
#include "runtime/runtime.h"
#include "storage/vacancies.h"

namespace unimem {
namespace {

// Null unless results stay in an allocator that has statistics.
c10::DeviceAllocator* keeper_of_results() {
  Engine* engine = queue::chosen_engine();
  return engine && engine->keeps_results()
             ? dynamic_cast<c10::DeviceAllocator*>(engine->allocator())
             : nullptr;
}

class DeviceAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    return device_allocator(resolve_index(-1))->allocate(nbytes);
  }
  c10::DeleterFnPtr raw_deleter() const override { return &pool::free; }
  void copy_data(void* dest, const void* src, size_t count) const override {
    default_copy_data(dest, src, count);
  }

  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  void emptyCache(c10::MempoolId_t) override {
    end_finished_side_work();
    pool::empty_cache();
    if (c10::DeviceAllocator* keeper = keeper_of_results()) keeper->emptyCache();
    residency::empty_cache();
    const Ownership lock;
    vacancies.clear();
  }

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    end_finished_side_work();
    auto stats = pool::stats(resolve_index(device));
    if (c10::DeviceAllocator* keeper = keeper_of_results()) {
      const auto kept = keeper->getDeviceStats(0);
      auto& reserved = stats.reserved_bytes[0];
      reserved.current += kept.reserved_bytes[0].current - kept.allocated_bytes[0].current;
      reserved.peak = std::max(reserved.peak, reserved.current);
    }
    return stats;
  }

  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    resolve_index(device);
    Engine* engine = queue::chosen_engine();
    if (residency::is_on(engine)) {
      const auto [free, total] = budget::memory_of(*engine);
      // Tensors that have been moved will take their room at their first use.
      const size_t wanted = budget::wanted_bytes(), resident = gpu_blocks.held_bytes();
      return {free - std::min(free, wanted - std::min(wanted, resident)), total};
    }
    SystemMemory memory = system_memory();
    memory.available -= std::min(memory.available, pool::untouched_bytes());
    const size_t limit = engine ? engine->facts().working_set_bytes : 0;
    if (limit == 0) return {memory.available, memory.total};
    c10::DeviceAllocator* keeper = keeper_of_results();
    const size_t used =
        mapped_bytes(*engine) + (keeper ? keeper->getDeviceStats(0).reserved_bytes[0].current : 0);
    return {std::min(memory.available, limit - std::min(limit, used)),
            std::min(memory.total, limit)};
  }

  void resetAccumulatedStats(c10::DeviceIndex device) override {
    pool::reset_accumulated_stats(resolve_index(device));
  }
  void resetPeakStats(c10::DeviceIndex device) override {
    pool::reset_peak_stats(resolve_index(device));
  }
};

}  // namespace

void register_device_allocator() {
  c10::SetAllocator(kUnimem, new DeviceAllocator());
}

}  // namespace unimem
