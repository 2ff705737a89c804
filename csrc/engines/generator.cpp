#include "engines/generator.h"

#include <ATen/CPUGeneratorImpl.h>

#include "pool/devices.h"

namespace unimem {
namespace {

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::Device device, at::Generator host)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  const at::Generator& host() const { return host_; }

  void set_current_seed(uint64_t seed) override { Locked(host_)->set_current_seed(seed); }
  uint64_t current_seed() const override { return Locked(host_)->current_seed(); }
  uint64_t seed() override { return Locked(host_)->seed(); }
  // The CPU's generator has no offset, but torch pickles one for every other device.
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset == 0, "A unimem generator has no offset. Use get_state() and set_state().");
  }
  uint64_t get_offset() const override { return 0; }
  void set_state(const c10::TensorImpl& state) override { Locked(host_)->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return Locked(host_)->get_state();
  }

 private:
  // Callers hold our mutex, but kernels draw under the host generator's.
  class Locked {
   public:
    explicit Locked(const at::Generator& host)
        : impl_(host.unsafeGetGeneratorImpl()), guard_(impl_->mutex_) {}
    c10::GeneratorImpl* operator->() const { return impl_; }

   private:
    c10::GeneratorImpl* impl_;
    std::lock_guard<std::mutex> guard_;
  };

  Generator* clone_impl() const override {
    return new Generator(device(), at::Generator(Locked(host_)->clone()));
  }

  const at::Generator host_;
};

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* const generators = [] {
    auto* all = new std::vector<at::Generator>();
    for (c10::DeviceIndex i = 0; i < device_count(); ++i) {
      all->push_back(
          at::make_generator<Generator>(resolve_device(i), at::detail::getDefaultCPUGenerator()));
    }
    return all;
  }();
  return (*generators)[resolve_index(index)];
}

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<Generator>(resolve_device(index), at::detail::createCPUGenerator());
}

at::Generator host_generator(const at::Generator& generator) {
  return generator.get<Generator>()->host();
}

}  // namespace unimem
