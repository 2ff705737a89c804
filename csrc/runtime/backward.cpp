// Note [No device thread]
// torch's autograd engine starts a thread for each accelerator the first time that it runs. For
// host memory that thread only does harm: it adds a hand-over to every pass and a second OpenMP
// pool, and once it exists no forked child can run backward, not even on the CPU. So the engine is
// started while the guard reports no devices, and torch_unimem/patches.py runs every pass with
// multithreading off.
#include <torch/csrc/autograd/engine.h>

#include "runtime/runtime.h"

namespace unimem {

void start_autograd_without_device_thread() {
  const HideDevices hidden;
  torch::autograd::Engine::get_default_engine().initialize_device_threads_pool();
}

}  // namespace unimem
