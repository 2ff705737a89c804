// Note [Mapped memory keeps its deleter]
// torch knows shared memory and mapped files by their deleter, and reads the file's name and
// descriptor from the deleter's context. Behind a reference count, is_shared() would turn false and
// a DataLoader batch would silently stop being shared. So such a source keeps its deleter, over a
// stand-in context that describes the same file and holds the source's share of the bytes.
#pragma once

#include <c10/core/Allocator.h>

namespace unimem {

struct StandIn {
  virtual ~StandIn();
  // This object, as the type that the mapped deleter expects.
  virtual void* as_context() = 0;

  c10::DataPtr bytes;
};

// Whether other processes can map it too, unlike a file that is only being read.
bool is_shared_memory(const c10::DataPtr& data_ptr);

// Null unless `data_ptr` is mapped memory whose file still exists. The caller fills in `bytes`.
std::unique_ptr<StandIn> make_stand_in(const c10::DataPtr& data_ptr);

// The share that a stand-in holds, or null if `data_ptr` has no stand-in.
const c10::DataPtr* behind_stand_in(const c10::DataPtr& data_ptr);

}  // namespace unimem
