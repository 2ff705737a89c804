// Note [Mapped memory keeps its deleter]
// torch knows shared memory and mapped files by their deleter, and reads the file's name and
// descriptor from the deleter's context. Behind our deleter, is_shared() would turn false and
// a DataLoader batch would silently stop being shared. So such a source keeps its deleter, over a
// proxy context that describes the same file and owns the source's Holder.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Storage.h>

namespace unimem {

struct FileProxy {
  virtual ~FileProxy() = default;
  // This object, as the type that the mapped deleter expects.
  virtual void* as_context() = 0;

  c10::DataPtr bytes;
};

bool is_mapped_memory(const c10::DataPtr& data_ptr);

// Whether other processes can map it too, unlike a file that is only being read.
bool is_shared_memory(const c10::DataPtr& data_ptr);

// Null unless `data_ptr` is mapped memory whose file still exists. The caller fills in `bytes`.
std::unique_ptr<FileProxy> make_file_proxy(const c10::DataPtr& data_ptr);

// The pointer that a proxy owns, or null if `data_ptr` has no proxy.
const c10::DataPtr* behind_file_proxy(const c10::DataPtr& data_ptr);

// Unimem storages in shared memory. torch sends only CPU storages to other processes, so one
// travels as a CPU storage over the same mapping. See Note [Mapped memory keeps its deleter].

// Whether the storage reaches shared memory through a move, which hides that from torch.
bool in_shared_memory(const c10::Storage& storage);

// Whether another process can map those bytes, given their file's name or else its descriptor.
bool can_be_sent(const c10::Storage& storage, bool by_name);

// Like alias_storage() to the CPU, but torch knows the result as shared memory if the bytes are.
c10::Storage share_with_host(const c10::Storage& source);

// Copies `storage`'s values to the shared memory of `host`, and gives it those bytes for good.
void move_to_shared_memory(const c10::Storage& storage, const c10::Storage& host);

}  // namespace unimem
