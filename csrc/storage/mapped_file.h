// Keeps moved bytes from a later change to the file that they were mapped from.
//
// Note [A file is used in place only while it cannot change]
// A private mapping still shows what another process writes to its file, and faults once the file
// is cut short. On Linux we hold a read lease: whoever opens the file for writing is held up until
// a thread of ours has put the bytes into other pages, at the same addresses. On macOS we map a
// clone of the file, which has no name.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/util/IntrusiveList.h>

#include <atomic>
#include <memory>

#include "base/byte_range.h"
#include "storage/file_pages.h"

namespace unimem {

class SourceFile;

class MappedFile : public c10::IntrusiveListHook {
 public:
  // `bytes` lie in `whole`, the storage of a file that torch maps privately.

  // A mapping of our own with the same values, which no write to torch's reaches. Null if there
  // can be none, and `refusal` then is the reason for the audit.
  static std::shared_ptr<MappedFile> map_again(c10::StorageImpl& whole, ByteRange bytes,
                                               const char*& refusal);
  // Guards torch's own mapping, which must outlive the result. Without a lease the bytes leave now.
  static std::shared_ptr<MappedFile> guard(c10::StorageImpl& whole, ByteRange bytes);

  // Throws if the storage's bytes could not be saved from a change to their file.
  static void refuse_if_lost(const c10::StorageImpl& storage) {
    if (lost_count_.load(std::memory_order_relaxed) > 0) [[unlikely]]
      refuse_if_lost(storage.data());
  }

  MappedFile(ByteRange bytes, bool is_ours);
  ~MappedFile();

  // Copies some of the bytes, whose pages leave this process's memory as it goes.
  void copy_out(ByteRange from, void* to);

  // Puts the bytes into anonymous pages, unless they have left. The audit hears of it later.
  void leave_file(std::string_view reason);

  // Once this has said yes, the bytes never return to their file, and may be written in place.
  bool has_left() const;

  // Makes the pages read-only, since a GPU's driver takes writable ones for written and has the
  // system copy each. False if they have to leave the file instead, as for a driver that `pins`.
  bool prepare_for_driver(bool pins);

  const ByteRange bytes;
  const bool is_ours;

 private:
  friend class SourceFile;
  friend class LeasedFile;

  enum class Place {
    InFile,
    Away,  // The bytes return if the file's writer changes nothing.
    Left,
    LostForMemory,
    LostForTime,
  };

  static void refuse_if_lost(const void* address);

  // These need Lock::Files.
  ByteRange pages_in_file() const { return {pages_.begin + moved_out_, pages_.end}; }
  // Reads through `descriptor`, if there is one, which unlike a page cannot fault.
  bool move_to_anonymous_pages(int descriptor = -1);
  void lose(Place why);

  static inline std::atomic<size_t> lost_count_{0};

  const ByteRange pages_;
  size_t offset_ = 0;     // Of those pages in the file.
  size_t moved_out_ = 0;  // So many of their first bytes are in the file no longer.
  bool is_read_only_ = false;
  std::shared_ptr<SourceFile> file_;
  mutable std::atomic<Place> place_{Place::InFile};
};

void register_mapped_files();

}  // namespace unimem
