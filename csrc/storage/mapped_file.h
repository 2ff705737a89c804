// Keeps moved bytes from a later change to the file that they were mapped from.
//
// Note [A file is used in place only while it cannot change]
// A private mapping still shows what another process writes to its file, and faults once the file
// is cut short. On Linux we hold a read lease: whoever opens the file for writing is held up until
// a thread of ours has put the bytes into anonymous pages, at the same addresses. On macOS we map a
// clone of the file, which has no name.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/util/IntrusiveList.h>

#include <atomic>
#include <memory>

#include "base/byte_range.h"

namespace unimem {

struct OpenFile;

class MappedFile : public c10::IntrusiveListHook {
 public:
  // `bytes` lie in `whole`, the storage of a file that torch maps privately.

  // A mapping of our own with the same values, which no write to torch's reaches. Null if some
  // have been written already, or if the file could change unseen.
  static std::shared_ptr<MappedFile> map_again(c10::StorageImpl& whole, ByteRange bytes);
  // Guards torch's own mapping, which must outlive the result. Without a lease the bytes leave now.
  static std::shared_ptr<MappedFile> guard(c10::StorageImpl& whole, ByteRange bytes);

  MappedFile(ByteRange bytes, bool is_ours);
  ~MappedFile();

  // Copies some of the bytes, whose pages leave this process's memory as it goes.
  void copy_out(ByteRange from, void* to);

  // Puts the bytes into anonymous pages, unless they are there. The audit hears of it later.
  void leave_file(std::string_view reason);

  bool has_left() const { return has_left_; }

  // Makes the pages read-only, since a GPU's driver takes writable ones for written and has the
  // system copy each. False if they have to leave the file instead, as for a driver that `pins`.
  bool prepare_for_driver(bool pins);

  const ByteRange bytes;
  const bool is_ours;

 private:
  friend struct OpenFile;

  bool leave_file_locked(std::string_view reason);

  const ByteRange pages_;
  std::shared_ptr<OpenFile> file_;
  std::atomic<bool> has_left_{false};
};

// Whether the system tells which pages of a private mapping have been written. gVisor does not.
bool tells_written_pages();

// Takes a mapped file's pages out of this process's memory, unless some have been written.
void drop_file_pages(ByteRange bytes);

void register_mapped_files();

}  // namespace unimem
