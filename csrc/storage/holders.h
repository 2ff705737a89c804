// New storages over the bytes of another. See Note [Storages hold a range of a Buffer].
#pragma once

#include "storage/buffer.h"

namespace unimem {

struct LazyCopy {
  c10::Storage storage;
  const char* refusal = nullptr;  // Why there is none, so that the copy has to be made now.
};

// A storage on `device` that stands for a copy of `nbytes` of `source`, from `offset` on. With
// kNativeHolder, it only carries the data pointer to the caller.
LazyCopy lazy_copy(const c10::Storage& source, size_t offset, size_t nbytes, c10::Device device);

// How a new holder of all of a storage's bytes stands to that storage.
enum class Tie {
  Shares,  // Each sees the other's writes. Lazy holders are given their copies first.
  Reads,   // It is ours, on the host or a GPU, and is never written. Nothing is copied.
  AsItIs,  // It shares, unless that would take a copy.
};

c10::Storage alias_storage(const c10::Storage& source, c10::Device device, Tie tie = Tie::Shares);

// The same for an `alias` that exists, and owns nothing. One for a GPU keeps its address.
void make_holder(const c10::Storage& alias, const c10::Storage& source, Tie tie);

// Whether another storage sees writes to this one.
bool has_sharers(const c10::Storage& storage);

// The address of the bytes, which no other move's result on the same device has: libraries take two
// storages at one address for tied weights.
const void* distinct_address(const c10::Storage& storage);

void register_storage_aliasing();

// Set for an op that touches no bytes, such as set_. No copy is made for it, so two of its aliases
// may have one address and still stand for storages that do not share.
inline thread_local bool may_lend_lazy_twins = false;

}  // namespace unimem
