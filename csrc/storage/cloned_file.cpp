// On macOS, moves map a nameless clone of the file.
// See Note [A file is used in place only while it cannot change].
#include "storage/source_file.h"

#ifndef __linux__
#include <fcntl.h>
#include <sys/clonefile.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <optional>

namespace unimem {
namespace {

class ClonedFile final : public SourceFile {
 public:
  using SourceFile::SourceFile;

  // After a change to the file, torch's mapping may show old pages beside new ones. No clone is
  // sure to equal it then, so its moves copy.
  const char* hold() override {
    if (!is_as_first_seen()) return kChanged;
    if (has_clone()) return nullptr;
    close_clone();
    if (open_clones >= most_open_files()) return kTooManyFiles;
    if (!open_clone()) return errno == EMFILE ? kNoDescriptor : kUnwatched;
    if (is_as_first_seen()) return nullptr;
    return close_clone(), kChanged;
  }

  void release_if_unused() override {
    if (mappings_.empty()) close_clone();
  }

  const char* map(size_t offset, size_t size, const char*& refusal) override {
    return map_from(clone_, offset, size, refusal);
  }

 private:
  static constexpr const char* kChanged = "mapped file has changed since it was loaded";
  static inline size_t open_clones = 0;

  bool is_as_first_seen() {
    name_ = file_mapped_at(source_.begin);
    struct stat now;
    if (stat(name_.path.c_str(), &now) != 0 || now.st_ino != name_.inode) return false;
    if (!first_seen_) first_seen_ = now;
    const timespec &then = first_seen_->st_mtimespec, &written = now.st_mtimespec;
    return then.tv_sec == written.tv_sec && then.tv_nsec == written.tv_nsec &&
           now.st_size == first_seen_->st_size &&
           static_cast<size_t>(now.st_size) >= source_.size();
  }

  // The program may have closed the descriptor, and got its number for another file.
  bool has_clone() const {
    struct stat now;
    return clone_ >= 0 && fstat(clone_, &now) == 0 && now.st_ino == of_clone_.st_ino &&
           now.st_dev == of_clone_.st_dev;
  }

  bool open_clone() {
    std::error_code ignored;
    std::string folder = std::filesystem::temp_directory_path(ignored) / "unimem-XXXXXX";
    if (ignored || !mkdtemp(folder.data())) return false;
    const std::string clone = folder + "/clone";
    if (clonefile(name_.path.c_str(), clone.c_str(), 0) == 0) {
      clone_ = open(clone.c_str(), O_RDONLY | O_CLOEXEC);
    }
    const int error = errno;
    unlink(clone.c_str());
    rmdir(folder.c_str());
    errno = error;
    open_clones += clone_ >= 0;
    return clone_ >= 0 && fstat(clone_, &of_clone_) == 0;
  }

  void close_clone() {
    if (has_clone()) close(clone_);
    open_clones -= clone_ >= 0;
    clone_ = -1;
  }

  int clone_ = -1;
  struct stat of_clone_{};
  std::optional<struct stat> first_seen_;
};

}  // namespace

std::shared_ptr<SourceFile> SourceFile::make(c10::StorageImpl& whole) {
  return std::make_shared<ClonedFile>(whole);
}

void register_mapped_files() {}

}  // namespace unimem
#endif
