#include "random/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/hash.h>

#include <cstring>

#include "base/flags.h"
#include "base/library.h"
#include "base/torch_internals.h"
#include "engines/engine.h"
#include "ordering/queue.h"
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
  // `salt` is mixed into the seed of `own`.
  Generator(c10::Device device, at::Generator own, uint64_t salt, bool is_default)
      : c10::GeneratorImpl(device, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        own_(std::move(own)),
        salt_(salt),
        is_default_(is_default) {}

  const at::Generator& host() const {
    return is_default_ && flags::random == Random::Cpu ? at::detail::getDefaultCPUGenerator()
                                                       : own_;
  }

  at::Generator native(Engine& engine) const {
    const c10::Device device = engine.device();
    if (is_default_) return device.is_cpu() ? own_ : at::globalContext().defaultGenerator(device);
    const std::lock_guard lock(native_mutex_);
    if (!native_.defined() || native_.device() != device) {
      native_ = device.is_cpu() ? own_
                                : at::globalContext()
                                      .getAcceleratorHooksInterface(device.type())
                                      .getNewGenerator(device.index());
      if (native_ != own_) native_.set_current_seed(own_seed());
    }
    return native_;
  }

  void pass_on_seed(Engine& engine) {
    if (!seed_is_unsent_.exchange(false) || native(engine) == own_) return;
    const uint64_t seed = own_seed();
    const LockedGenerator gpu(native(engine));
    if (gpu->current_seed() != seed) gpu->set_current_seed(seed);
  }

  void set_current_seed(uint64_t seed) override {
    in_use()->set_current_seed(seed);
    if (!is_default_) {
      const std::lock_guard lock(native_mutex_);
      if (native_.defined()) LockedGenerator{native_}->set_current_seed(seed);
    }
    LockedGenerator{own_}->set_current_seed(seed ^ salt_);
    seed_is_unsent_ = !drawing_engine();
  }
  uint64_t current_seed() const override {
    return stream() == own_ ? own_seed() : in_use()->current_seed();
  }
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

  // A state goes back to the stream that it came from, which its size tells. On the cpu engine a
  // GPU's state seeds the stream, so that a checkpoint from a GPU resumes, and always alike.
  void set_state(const c10::TensorImpl& state) override {
    constexpr int64_t kLargestGpuState = 1024;
    if (state.numel() > kLargestGpuState) return LockedGenerator(host())->set_state(state);
    uint64_t seed_and_offset[2];
    Engine* engine = drawing_engine();
    const bool on_gpu = engine && !engine->device().is_cpu();
    if (on_gpu && (!engine->device().is_mps() || state.numel() != sizeof(seed_and_offset))) {
      return LockedGenerator(native(*engine))->set_state(state);
    }
    at::detail::check_rng_state(state);
    TORCH_CHECK(state.numel() == sizeof(seed_and_offset), "A random state of ", state.numel(),
                " bytes is neither the CPU's nor a seed and an offset. Restore it on the engine "
                "that saved it, or call torch.unimem.manual_seed().");
    std::memcpy(seed_and_offset, state.data(), sizeof(seed_and_offset));
    LockedGenerator(on_gpu ? native(*engine) : host())
        ->set_current_seed(c10::get_hash(seed_and_offset[0], seed_and_offset[1]));
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return in_use()->get_state(); }

 private:
  uint64_t own_seed() const { return LockedGenerator(own_)->current_seed() ^ salt_; }

  at::Generator stream() const {
    Engine* engine = drawing_engine();
    return engine ? native(*engine) : host();
  }
  LockedGenerator in_use() const { return LockedGenerator(stream()); }

  Generator* clone_impl() const override {
    auto* copy = new Generator(device(), at::Generator(LockedGenerator(host())->clone()),
                               host() == own_ ? salt_ : 0, /*is_default=*/false);
    if (drawing_engine()) copy->native_ = at::Generator(in_use()->clone());
    return copy;
  }

  const at::Generator own_;
  const uint64_t salt_;
  const bool is_default_;
  std::atomic<bool> seed_is_unsent_{false};
  mutable std::mutex native_mutex_;
  mutable at::Generator native_;
};

thread_local c10::DeviceIndex drawing_device = -1;

void draw_from_the_device(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                          torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  c10::IValue& generator = torch::jit::peek(*stack, *schema.argumentIndexWithName("generator"),
                                            schema.arguments().size());
  const bool is_missing = generator.isNone() || !generator.toGenerator().defined();
  if (is_missing && keys.highestBackendKey() == c10::BackendComponent::CPUBit) {
    generator = host_generator(default_generator(drawing_device));
  }
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, internals::kDrawingKey);
  op.redispatchBoxed(keys & below, stack);
}

}  // namespace

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const auto* const generators = [] {
    constexpr uint64_t kSalt = 0x9E3779B97F4A7C15;
    const uint64_t seed = at::detail::getDefaultCPUGenerator().current_seed();
    auto* all = new std::vector<at::Generator>();
    for (c10::DeviceIndex i = 0; i < device_count(); ++i) {
      all->push_back(at::make_generator<Generator>(
          resolve_device(i), at::detail::createCPUGenerator(seed ^ kSalt), kSalt, true));
    }
    return all;
  }();
  return (*generators)[resolve_index(index)];
}

at::Generator new_generator(c10::DeviceIndex index) {
  // Choosing runs Python, which must not happen later, under the generator's mutex.
  if (flags::random == Random::Engine) queue::active_engine();
  return at::make_generator<Generator>(resolve_device(index), at::detail::createCPUGenerator(),
                                       /*salt=*/0, /*is_default=*/false);
}

void pass_on_seed(Engine& engine) {
  if (flags::random == Random::Engine) default_generator(-1).get<Generator>()->pass_on_seed(engine);
}

Engine* drawing_engine() {
  return flags::random == Random::Engine ? queue::chosen_engine() : nullptr;
}

at::Generator host_generator(const at::Generator& generator) {
  Engine* engine = drawing_engine();
  if (!engine) return generator.get<Generator>()->host();
  if (engine->device().is_cpu()) return native_generator(*engine, generator);
  const LockedGenerator native(native_generator(*engine, generator));
  const uint64_t offset = native->get_offset();
  native->set_offset(offset + 4);  // Philox's smallest step.
  return at::detail::createCPUGenerator(c10::get_hash(native->current_seed(), offset));
}

at::Generator native_generator(Engine& engine, const at::Generator& generator) {
  return generator.get<Generator>()->native(engine);
}

DrawingScope::DrawingScope(c10::Device device)
    : index_(drawing_device, device.index()), catching_(internals::kDrawingKey) {}

void register_drawing() {
  default_generator(0);  // See Note [Statics are made before any fork].
  kernels_for("_", internals::kDrawingKey).fallback(torch::CppFunction::makeFallthrough());
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (!op || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU) ||
        !op->schema().argumentIndexWithName("generator")) {
      continue;
    }
    kernels_for("aten", internals::kDrawingKey)
        .impl(c10::toString(name).c_str(),
              torch::CppFunction::makeFromBoxedFunction<&draw_from_the_device>());
  }
}

}  // namespace unimem
