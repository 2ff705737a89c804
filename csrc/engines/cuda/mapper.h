#pragma once

#include "engines/mapper.h"
#include "host_registration.h"

namespace unimem {

// Registers exact byte ranges, which the drivers accept even when two lie in one page.
class CudaMapper final : public Mapper {
 public:
  explicit CudaMapper(std::unique_ptr<drivers::HostRegistration> driver)
      : driver_(std::move(driver)), facts_(driver_->facts()) {}

  const drivers::HostRegistration::Facts& facts() const { return facts_; }

  Rules rules() const override { return {.sees_all_memory = facts_.coherent}; }

  std::optional<Region> map(ByteRange range) override {
    void* base = const_cast<char*>(range.begin);
    const bool ours = !driver_->is_covered(base, range.size());  // Pinned memory is mapped already.
    if (ours && !(facts_.can_register && driver_->register_range(base, range.size()))) {
      return std::nullopt;
    }
    if (void* handle = driver_->device_pointer(base)) return Region{handle, ours};
    if (ours) driver_->unregister_range(base);
    return std::nullopt;
  }

  void unmap(ByteRange range, void*) override {
    driver_->unregister_range(const_cast<char*>(range.begin));
  }

 private:
  const std::unique_ptr<drivers::HostRegistration> driver_;
  const drivers::HostRegistration::Facts facts_;
};

}  // namespace unimem
