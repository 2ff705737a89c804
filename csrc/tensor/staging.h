// Every way in which bytes get to a GPU's kernels and back, where a mapping alone will not do.
// Each copy here is counted in the audit.
#pragma once

#include <c10/core/Storage.h>

namespace unimem {

class Engine;

// A copy of a storage's bytes from `first` to `last` in the engine's own memory, for one loan,
// which is using the storage.
class Stage {
 public:
  Stage(Engine& engine, c10::StorageImpl& owner, size_t first, size_t last, bool written);

  const c10::Storage& alias() const { return alias_; }
  void write_back();

 private:
  Engine& engine_;
  c10::StorageImpl& owner_;
  const size_t first_;
  c10::Storage alias_;
  c10::Storage before_;  // The values that it started with, if it is written.
};

// Thrown from inside a kernel that tries to grow an alias which has to stay where it is.
struct CannotGrow : c10::Error {
  CannotGrow()
      : c10::Error("A lent alias cannot grow. Resize the unimem tensor before lending it.") {}
};
c10::Allocator* refusing_allocator();

// Bytes that a kernel allocated, as bytes on `device`. They are copied only if they are neither the
// pool's nor visible to the host.
c10::DataPtr take_back_bytes(Engine& engine, c10::DataPtr native, size_t nbytes,
                             c10::Device device);
// The same for a storage that has other holders.
c10::Storage take_back_bytes(Engine& engine, const c10::Storage& native, c10::Device device,
                             bool stays_on_gpu = false);

}  // namespace unimem
