// The file behind one of torch's mappings. The record lasts as long as that mapping, so that a move
// need not look for the file again, and the file is open only while moved bytes are in it.
// leased_file.cpp completes it for Linux, and cloned_file.cpp for macOS. Lock::Files guards it.
#pragma once

#include "storage/mapped_file.h"

namespace unimem {

class SourceFile : public std::enable_shared_from_this<SourceFile> {
 public:
#ifdef __linux__
  static constexpr bool kIsLeased = true;
#else
  static constexpr bool kIsLeased = false;
#endif
  // The audit's reasons.
  static constexpr const char* kUnwatched = "mapped file could change unseen";
  static constexpr const char* kWritten = "mapped file's tensor has been written";
  static constexpr const char* kNoDescriptor = "the process has no descriptor left (ulimit -n)";
  static constexpr const char* kTooManyFiles =
      "mapped files have reached their limit, a quarter of ulimit -n";

  static std::shared_ptr<SourceFile> behind(c10::StorageImpl& whole);

  explicit SourceFile(c10::StorageImpl& whole);
  virtual ~SourceFile() = default;

  // Keeps the file from changing unseen, or returns why that cannot be done.
  virtual const char* hold() = 0;
  virtual void release_if_unused() = 0;

  // Maps a part of a file that is held. Null, with a `refusal`, if the system does not.
  virtual const char* map(size_t offset, size_t size, const char*& refusal) = 0;
  void add(MappedFile& mapping, size_t offset);

  size_t offset_of(ByteRange pages) const { return pages.begin - source_.begin; }
  const std::string& path() const { return name_.path; }

 protected:
  static size_t most_open_files();
  static const char* map_from(int descriptor, size_t offset, size_t size, const char*& refusal);

  const ByteRange source_;  // torch's mapping.
  FileName name_;
  c10::IntrusiveList<MappedFile> mappings_;

 private:
  static std::shared_ptr<SourceFile> make(c10::StorageImpl& whole);

  const c10::weak_intrusive_ptr<c10::StorageImpl> whole_;
};

}  // namespace unimem
