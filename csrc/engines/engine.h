// An engine is a native torch device whose kernels compute on unimem bytes.
//
// Note [Engines may be late and elsewhere]
// An engine may reach the bytes at another address than the host does, and its kernels may still
// be running when the call that launched them returns. So an alias is made only from what map()
// returns, and the host calls fence() before it touches bytes that queued work may use.
#pragma once

#include <c10/core/Device.h>

#include <optional>
#include <string_view>

#include "memory/shared_bytes.h"

namespace unimem {

// Where an engine's kernels find a range of host bytes.
struct NativeBytes {
  void* handle;   // A native storage's data pointer: an address, or a buffer object.
  size_t offset;  // From the start of that storage to the first byte.
};

class Engine {
 public:
  virtual ~Engine() = default;

  virtual std::string_view name() const = 0;
  // The device that aliases are tagged with.
  virtual c10::Device device() const = 0;
  // Empty if the engine cannot reach these bytes in place.
  virtual std::optional<NativeBytes> map(Extent bytes) = 0;
  // Returns when all queued work is done.
  virtual void fence() = 0;
  // Whether fence() would return at once.
  virtual bool idle() = 0;
};

Engine& cpu_engine();
Engine& active_engine();

}  // namespace unimem
