// What ATen asks of an accelerator: generators, pinned memory and storage resizing.
#include <ATen/Context.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>

#include "pool/allocators.h"
#include "pool/devices.h"
#include "pool/pool.h"
#include "random/generator.h"
#include "residency/residency.h"
#include "runtime/runtime.h"
#include "storage/doors.h"

namespace unimem {
namespace {

// We hold torch's one accelerator slot, so pinning for a real GPU has to be passed on to it.
std::optional<c10::DeviceType> real_gpu() {
  if (at::hasCUDA()) return c10::kCUDA;
  if (at::hasXPU()) return c10::kXPU;
  return std::nullopt;
}

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }

  c10::DeviceIndex deviceCount() const override { return device_count(); }
  c10::DeviceIndex getCurrentDevice() const override { return current_device(); }
  void setCurrentDevice(c10::DeviceIndex index) const override { set_current_device(index); }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex index) const override {
    if (index < 0) return -1;
    const c10::DeviceIndex previous = current_device();
    set_current_device(index);
    return previous;
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex index) const override {
    return exchangeDevice(index);
  }
  c10::Device getDeviceFromPtr(void* data) const override {
    return resolve_device(pool::heap_of(data).value_or(-1));
  }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(c10::DeviceIndex index) const override {
    return new_generator(index);
  }

  c10::Allocator* getPinnedMemoryAllocator() const override {
    const auto gpu = real_gpu();
    return gpu ? at::globalContext().getPinnedMemoryAllocator(gpu) : pinned_allocator();
  }
  bool isPinnedPtr(const void* data) const override {
    const auto gpu = real_gpu();
    return gpu ? at::globalContext().isPinnedPtr(data, gpu) : pool::heap_of(data) == pool::kPinned;
  }

  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t nbytes) const override {
    if (!storage.resizable() || std::min(nbytes, storage.nbytes()) > 0) {
      return resize_storage(storage, nbytes);
    }
    // No value is kept, as when FSDP frees a weight or makes room for one.
    c10::DataPtr bytes = residency::allocate_result(storage.device(), nbytes);
    Uses uses(storage, Intent::Read);
    begin_uses(uses);
    replace_bytes(storage, std::move(bytes), nbytes, storage.data());
    note_owner(storage);
  }
};

}  // namespace

void register_hooks() {
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  // is_pinned() answers false until the accelerator counts as initialised.
  at::globalContext().lazyInitDevice(kUnimem);
}

}  // namespace unimem
