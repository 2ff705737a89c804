// Who besides torch's storages can reach a storage's bytes.
#pragma once

#include <optional>

#include "storage/uses.h"

namespace unimem {

// Lives for as long as a NumPy array, a DLPack consumer or a storage slice has the bytes' address.
// Meanwhile the storage keeps that address and overlaps no lazy holder.
class Export : public c10::intrusive_ptr_target {
 public:
  explicit Export(const c10::Storage& storage);
  ~Export() override;

 private:
  const WeakStorage storage_;  // No other storage gets its address meanwhile.
  Uses uses_;
  const char* pinned_end_ = nullptr;
};

// Whether the bytes lie in an exported storage that says that it is pinned.
bool is_in_pinned_export(const Ownership&, ByteRange bytes);

// Has `slice`, which torch has just cut from a storage, carry that storage's export.
void export_slice(const c10::Storage& slice, std::shared_ptr<Export> whole);
// torch gives no other way to know a slice than by the deleter of one.
void learn_storage_slices(const c10::Storage& example);

// The storage of the whole file that `storage` lies in, if torch maps it for this process alone.
c10::StorageImpl* private_file_behind(c10::StorageImpl& storage);

// Whether torch allocated the bytes of a storage that has no holder.
bool is_torchs_own(c10::StorageImpl& storage);

}  // namespace unimem
