#include "engines/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <c10/util/hash.h>

#include "base/flags.h"
#include "engines/engine.h"
#include "engines/queue.h"
#include "pool/devices.h"

namespace unimem {
namespace {

// Callers hold the unimem generator's mutex, but kernels draw under the inner one's.
class LockedGenerator {
 public:
  explicit LockedGenerator(at::Generator inner)
      : inner_(std::move(inner)), guard_(inner_.mutex()) {}
  c10::GeneratorImpl* operator->() const { return inner_.unsafeGetGeneratorImpl(); }

 private:
  at::Generator inner_;
  std::lock_guard<std::mutex> guard_;
};

class Generator final : public c10::GeneratorImpl {
 public:
  Generator(c10::Device device, at::Generator host)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host_(std::move(host)) {}

  const at::Generator& host() const { return host_; }

  at::Generator native(Engine& engine) const {
    const c10::Device device = engine.device();
    if (is_default()) return at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(native_mutex_);
    if (!native_.defined() || native_.device() != device) {
      const auto& hooks = at::globalContext().getAcceleratorHooksInterface(device.type());
      native_ = hooks.getNewGenerator(device.index());
      native_.set_current_seed(LockedGenerator(host_)->current_seed());
    }
    return native_;
  }

  void set_current_seed(uint64_t seed) override {
    in_use()->set_current_seed(seed);
    if (is_default()) return;  // Its other stream is the CPU's or the GPU's too.
    LockedGenerator{host_}->set_current_seed(seed);
    const std::lock_guard lock(native_mutex_);
    if (native_.defined()) LockedGenerator{native_}->set_current_seed(seed);
  }
  uint64_t current_seed() const override { return in_use()->current_seed(); }
  uint64_t seed() override {
    const uint64_t seed = in_use()->seed();
    set_current_seed(seed);
    return seed;
  }
  // The CPU's generator has no offset, but torch pickles one for every other device.
  void set_offset(uint64_t offset) override {
    if (drawing_engine()) return in_use()->set_offset(offset);
    TORCH_CHECK(offset == 0, "A unimem generator has no offset. Use get_state() and set_state().");
  }
  uint64_t get_offset() const override { return drawing_engine() ? in_use()->get_offset() : 0; }

  // A state goes back to the stream that it came from, which its size tells.
  void set_state(const c10::TensorImpl& state) override {
    constexpr int64_t kLargestGpuState = 1024;
    if (state.numel() > kLargestGpuState) return LockedGenerator(host_)->set_state(state);
    Engine* engine = queue::chosen_engine();
    TORCH_CHECK(engine, "A random state of ", state.numel(), " bytes is not the CPU's. If it was ",
                "saved with random=\"engine\", restore it with that flag on the same GPU engine.");
    LockedGenerator(native(*engine))->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return in_use()->get_state(); }

 private:
  bool is_default() const { return host_ == at::detail::getDefaultCPUGenerator(); }

  LockedGenerator in_use() const {
    Engine* engine = drawing_engine();
    return LockedGenerator(engine ? native(*engine) : host_);
  }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device(), at::Generator(LockedGenerator(host_)->clone()));
    if (drawing_engine()) copy->native_ = at::Generator(in_use()->clone());
    return copy;
  }

  const at::Generator host_;
  mutable std::mutex native_mutex_;
  mutable at::Generator native_;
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
  // Choosing runs Python, which must not happen later, under the generator's mutex.
  if (flags::random == Random::Engine) queue::active_engine();
  return at::make_generator<Generator>(resolve_device(index), at::detail::createCPUGenerator());
}

Engine* drawing_engine() {
  return flags::random == Random::Engine ? queue::chosen_engine() : nullptr;
}

at::Generator host_generator(const at::Generator& generator) {
  Engine* engine = drawing_engine();
  if (!engine) return generator.get<Generator>()->host();
  const LockedGenerator native(native_generator(*engine, generator));
  const uint64_t offset = native->get_offset();
  native->set_offset(offset + 4);  // Philox's smallest step.
  return at::detail::createCPUGenerator(c10::get_hash(native->current_seed(), offset));
}

at::Generator native_generator(Engine& engine, const at::Generator& generator) {
  return generator.get<Generator>()->native(engine);
}

}  // namespace unimem
