#include "engines/engine.h"

namespace unimem {
namespace {

// torch's CPU kernels: they see every byte where it is, and are done when they return.
class CpuEngine final : public Engine {
 public:
  std::string_view name() const override { return "cpu"; }
  c10::Device device() const override { return c10::kCPU; }
  std::optional<NativeBytes> map(Extent bytes) override {
    return NativeBytes{const_cast<char*>(bytes.begin), 0};
  }
  void fence() override {}
  bool idle() override { return true; }
};

}  // namespace

Engine& cpu_engine() {
  static auto* const engine = new CpuEngine();
  return *engine;
}

Engine& active_engine() {
  return cpu_engine();
}

}  // namespace unimem
