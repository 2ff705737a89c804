// Keeps a copy's values in the results of native moves.
//
// Note [The writer gets the copy]
// We see no read of a stock GPU's tensor, and its address may be in a graph or in a library. So of
// two sides that share bytes, the one that is written leaves: a CPU storage for new bytes on the
// host, and a GPU's for the stock allocator. The last holder writes in place.
//
// A CPU storage stays, and the GPU's leaves, wherever its old bytes could still be wanted: if the
// program has other threads, whose reads may be older than the move, or if it has views, has given
// its address, or is larger than what was moved. All but the last yield to a GPU's storage that has
// given its own address. See Note [Two lazy CPU tensors are observed] for other threads' reads.
//
// Note [Two ways to see a write]
// Kernels of other libraries ask for a mutable pointer, which runs the storage's hook. torch's own
// need not: none of MPS's does, nor do CUDA's foreach and fused ops. ops/native_writes.h finds
// those by their schemas. On MPS there is no hook, since it could run inside Metal's serial queue.
#pragma once

#include <c10/core/Storage.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <optional>

namespace unimem::native {

// Whether the storage is the result of a native move, and still on the host's bytes.
bool is_on_hosts_bytes(c10::StorageImpl& storage);
// What to add to such a storage's data pointer to get the host's address.
std::optional<ptrdiff_t> distance_to_host(c10::StorageImpl& storage);

// All of the following do nothing for any other storage, and note_stream() is then false.

// Afterwards a write to the storage reaches nothing else, and its address lasts.
void prepare_write(c10::StorageImpl& storage);
// For code that is about to get the storage, and whose writes no hook would show.
void prepare_unseen_write(c10::StorageImpl& storage);
// For Python code that is about to get the address.
void note_address(c10::StorageImpl& storage, bool may_write);
bool note_stream(const c10::DataPtr& bytes, c10::Stream stream);
// Gives the storage bytes from the stock allocator, the only ones that another process can open.
void prepare_sending(c10::StorageImpl& storage);
// A copy in the stock allocator's memory, made on the current stream.
c10::Storage stock_copy(const c10::Storage& storage);

// A graph would go on using the old address of a storage that is written later. So each one that
// shares its bytes gets its copy before a capture starts. This counts the capture as open.
void prepare_capture();

// Call it before a move makes a holder.
void prepare_move();

// Whether any storage still needs prepare_write(). It takes no lock if nothing has changed.
bool is_any_watched();

void register_writes();

}  // namespace unimem::native
