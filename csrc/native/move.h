// The stock device's own move, without the copy: a "cuda", "mps" or "xpu" storage over the host's
// bytes. native/writes.h keeps a copy's values, and native/freeing.h ends it.
#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <string>
#include <variant>

#include "base/byte_range.h"

namespace unimem {
class Engine;
}

namespace unimem::native {

// A smaller tensor is copied faster than it is mapped. Tests lower it.
inline std::atomic<size_t> smallest_move{size_t{1} << 20};

// The engine through which a GPU reaches the host's bytes, or why it has none. The bindings set it.
inline std::variant<Engine*, std::string> (*engine_for)(c10::Device gpu) = nullptr;

// Called before each result is handed out. ops/native_writes.h sets it.
inline void (*watch_ops)() = nullptr;

struct Moved {
  c10::Storage storage;
  size_t lead = 0;                // The tensor starts so many bytes into the storage.
  const char* refusal = nullptr;  // Why there is none.
};

// A storage on the engine's device that stands for a copy of `nbytes` of `source`, from `offset`
// on. Metal maps whole pages, so bytes in the middle of a file's page need a lead.
Moved move(Engine& engine, const c10::Storage& source, size_t offset, size_t nbytes,
           bool may_have_lead);

// For bytes of a mapped file that have to be copied after all. Their pages are dropped as it goes.
c10::Storage copy_from_file(Engine& engine, ByteRange bytes);

}  // namespace unimem::native
