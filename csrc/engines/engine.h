// An engine is a native torch device whose kernels compute on unimem bytes.
//
// Note [Engines may be late and elsewhere]
// An engine may reach the bytes at another address than the host does, and its kernels may still
// be running when the call that launched them returns. So an alias is made only from what the
// mapper returns, and the host waits before it touches bytes that a kernel may use.
#pragma once

#include <ATen/core/stack.h>
#include <c10/core/DispatchKeySet.h>
#include <c10/core/Event.h>
#include <c10/core/TensorOptions.h>
#include <c10/util/FunctionRef.h>

#include "engines/mapper.h"

namespace c10 {
class OperatorHandle;
}

namespace unimem {

struct EngineFacts {
  bool integrated;  // It uses the host's DRAM.
  bool unified;     // It does that, or has a coherent link to the host.
  bool maps_host_memory;
  std::string driver_version;
  size_t working_set_bytes = 0;  // How much the GPU should be given at once. Zero is no limit.
};

// Engines are never destroyed, because mappings refer to them until exit.
class Engine {
 public:
  virtual ~Engine() = default;

  // The device that aliases are tagged with.
  virtual c10::Device device() const = 0;
  virtual EngineFacts facts() const = 0;
  virtual Mapper& mapper() = 0;

  virtual bool supports(c10::ScalarType) const { return true; }
  // Whether torch's composites, such as attention, pick other kernels for its device than the
  // CPU's.
  virtual bool has_own_routes() const { return false; }

  // Whether kernels are fastest on memory from allocator(), which the host cannot touch.
  virtual bool has_own_memory() const { return false; }
  // Says that they are, of a GPU that uses the host's DRAM. An engine may ignore it.
  virtual void prefer_own_memory() {}

  // What its most demanding kernels need of an address.
  virtual size_t alignment() const { return 1; }
  // The allocator that its kernels take memory from.
  virtual c10::Allocator* allocator() const = 0;
  // Whether results stay in that allocator, where the host sees them.
  virtual bool keeps_results() const { return false; }
  // The host's address of a storage that a kernel allocated, or null if the host cannot see it.
  virtual void* host_address(const c10::Storage&) const { return nullptr; }

  // Launches an op on native tensors, in order after all earlier ones.
  virtual void launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                      torch::jit::Stack* stack) = 0;
  // The one that launch() uses, if the engine has streams.
  virtual std::optional<c10::Stream> stream() const { return std::nullopt; }
  // For copies that run beside the kernels.
  virtual std::optional<c10::Stream> second_stream() { return std::nullopt; }
  // Calls `call` with the device and the stream current that launch() uses.
  virtual void on_its_stream(c10::function_ref<void()> call) { call(); }
  virtual bool is_its_stream_current() const { return true; }
  // Returns when all launched work is done.
  virtual void synchronize() = 0;
  // The same for the work of every stream, the program's own included.
  virtual void synchronize_device() { synchronize(); }
  // Whether a kernel's error shows only in synchronize(), and not at an event or a query.
  virtual bool hides_errors() const { return false; }
  // Whether all launched work is done. It may wait, where the device cannot be asked.
  virtual bool idle() {
    synchronize();
    return true;
  }
  // An event behind all launched work, if the device has events.
  virtual std::optional<c10::Event> record(bool /*timed*/) { return std::nullopt; }

  // The key under which torch has this device's kernels.
  c10::DispatchKey key() const {
    return c10::computeDispatchKey(at::kFloat, at::kStrided, device());
  }

  size_t total_memory = 0;  // By the device's properties, which only torch's Python has.
};

}  // namespace unimem
