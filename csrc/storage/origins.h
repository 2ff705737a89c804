// Who besides torch's storages can reach a storage's bytes.
#pragma once

#include <optional>

#include "storage/buffer.h"

namespace unimem {

// Lives for as long as a NumPy array, a DLPack consumer or a storage slice has the bytes' address.
// Meanwhile the storage keeps that address and overlaps no lazy holder.
class Export {
 public:
  explicit Export(const c10::Storage& storage);
  Export(const Export&) = delete;
  Export& operator=(const Export&) = delete;
  ~Export();

 private:
  const WeakStorage storage_;
};

bool is_exported(const Ownership&, const c10::StorageImpl& storage);

// Has `slice`, which torch has just cut from a storage, carry that storage's export.
void export_slice(const c10::Storage& slice, std::shared_ptr<Export> whole);
// torch gives no other way to know a slice than by the deleter of one.
void learn_storage_slices(const c10::Storage& example);

// The storage of the whole file that `storage` lies in, if torch maps it for this process alone.
c10::StorageImpl* private_file_behind(c10::StorageImpl& storage);

// If an array or a loader's batch lies behind a storage and nobody else holds it, returns its size,
// and otherwise zero. The bindings set it. It takes the GIL.
inline size_t (*size_if_unheld)(const c10::Storage& storage) = nullptr;

// Whether torch allocated the bytes of a storage that has no holder.
bool is_torchs_own(c10::StorageImpl& storage);

// For a storage that is about to be sent to another process, which may write it.
void note_other_process(const c10::Storage& storage);

}  // namespace unimem
