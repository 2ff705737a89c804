// The record of a stock GPU's storage that stands on the host's bytes. It is private to this
// folder.
#pragma once

#include <c10/core/Stream.h>

#include <atomic>
#include <memory>
#include <optional>

#include "mapping/regions.h"
#include "storage/buffer.h"

namespace unimem {
class Engine;
}

namespace unimem::native {

// The context of such a storage's data pointer. Lock::Ownership guards what can change.
struct Record : c10::IntrusiveListHook {
  Holder& holder() const { return *static_cast<Holder*>(bytes.get_context()); }

  Engine* engine = nullptr;
  c10::DataPtr bytes;  // It owns the holder. See Note [Mappings die before their bytes].
  std::shared_ptr<Mapping> mapping;
  std::optional<WeakStorage> storage;
  size_t lead = 0;                           // The storage starts so many bytes before the holder.
  c10::SmallVector<c10::Stream, 2> streams;  // The move's, and then any that may use the bytes.
  uint64_t captures_before = 0;
  int process = 0;
  bool is_replaced = false;        // Its storage has got other bytes.
  bool is_mapped_in_file = false;  // The driver has pinned a file's pages.
  void* hook = nullptr;            // Before torch 2.13, the context that stands in for this one.
};

// Gives a new storage its record, and watches it for writes.
void attach(std::unique_ptr<Record> record, const c10::Storage& storage, void* handle);

// Copies all of `from`, inside any kernel or dispatch mode. A copy from the host is done
// afterwards.
void copy_unseen(const c10::Storage& to, size_t offset, const c10::Storage& from);

// Frees the bytes once the record's streams have passed what is queued now.
void free_later(std::unique_ptr<Record> record) noexcept;

}  // namespace unimem::native
