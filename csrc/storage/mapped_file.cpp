#include "storage/mapped_file.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>

#include "base/audit.h"
#include "base/locks.h"
#include "pool/pages.h"
#include "storage/source_file.h"

namespace unimem {
namespace {

// The program needs mappings too. macOS has no such limit, and gets Linux's default.
const size_t kMostFileMappings = [] {
  size_t limit = 0;
  return (std::ifstream("/proc/sys/vm/max_map_count") >> limit ? limit : 65530) / 4;
}();

// Lock::Files guards these.
size_t file_mappings = 0;
auto& lost_mappings = *new c10::IntrusiveList<MappedFile>();

const char* reason_not_to_trust(ByteRange pages) {
  errno = 0;
  if (is_unwritten(pages)) return nullptr;
  if (errno == EMFILE) return SourceFile::kNoDescriptor;
  return tells_written_pages() ? SourceFile::kWritten : "this system cannot use a file in place";
}

}  // namespace

MappedFile::MappedFile(ByteRange bytes, bool is_ours)
    : bytes(bytes), is_ours(is_ours), pages_(pages_around(bytes)) {}

MappedFile::~MappedFile() {
  std::unique_lock lock(mutex_for(Lock::Files));
  if (is_linked()) unlink();
  lost_count_ -= place_ >= Place::LostForMemory;
  if (file_) {
    file_mappings -= is_ours;
    file_->release_if_unused();
  }
  lock.unlock();
  if (is_ours) munmap(const_cast<char*>(pages_.begin), pages_.size());
}

std::shared_ptr<MappedFile> MappedFile::map_again(c10::StorageImpl& whole, ByteRange bytes,
                                                  const char*& refusal) {
  const ByteRange pages = pages_around(bytes);
  const std::lock_guard lock(mutex_for(Lock::Files));
  refusal = file_mappings < kMostFileMappings
                ? reason_not_to_trust(pages)
                : "mapped tensors have reached their limit, a quarter of vm.max_map_count";
  if (refusal) return nullptr;
  const std::shared_ptr<SourceFile> file = SourceFile::behind(whole);
  const size_t offset = file->offset_of(pages);
  const char* base = nullptr;
  if ((refusal = file->hold()) || !(base = file->map(offset, pages.size(), refusal))) {
    return file->release_if_unused(), nullptr;
  }
  auto mapping = std::make_shared<MappedFile>(
      ByteRange::at(base + (bytes.begin - pages.begin), bytes.size()), true);
  file->add(*mapping, offset);
  ++file_mappings;
  return mapping;
}

std::shared_ptr<MappedFile> MappedFile::guard(c10::StorageImpl& whole, ByteRange bytes) {
  auto mapping = std::make_shared<MappedFile>(bytes, false);
  const char* refusal = SourceFile::kUnwatched;
  if (SourceFile::kIsLeased) {
    const std::lock_guard lock(mutex_for(Lock::Files));
    const std::shared_ptr<SourceFile> file = SourceFile::behind(whole);
    if (!(refusal = file->hold())) file->add(*mapping, file->offset_of(mapping->pages_));
  }
  if (refusal) {
    audit::note_copy(refusal, bytes.size());
    mapping->leave_file({});
  }
  return mapping;
}

void MappedFile::copy_out(ByteRange from, void* to) {
  constexpr size_t kStep = 2 * kMiB;
  for (size_t done = 0, step; done < from.size(); done += step) {
    step = std::min(kStep, from.size() - done);
    std::memcpy(static_cast<char*>(to) + done, from.begin + done, step);
    const ByteRange pages = pages_around(ByteRange::at(from.begin + done, step));
    const std::lock_guard lock(mutex_for(Lock::Files));
    if (is_ours && moved_out_ == 0) {
      madvise(const_cast<char*>(pages.begin), pages.size(), MADV_DONTNEED);
    }
  }
}

bool MappedFile::has_left() const {
  Place place = place_;
  if (place == Place::Away) place_.compare_exchange_strong(place, Place::Left);
  return place != Place::InFile;
}

void MappedFile::leave_file(std::string_view reason) {
  const std::lock_guard lock(mutex_for(Lock::Files));
  if (has_left()) return;
  TORCH_CHECK_WITH(OutOfMemoryError, move_to_anonymous_pages(), "unimem has no memory for ",
                   bytes.size(), " bytes that have to leave their mapped file. Free some tensors.");
  place_ = Place::Left;
  if (is_linked()) unlink();
  if (file_) file_->release_if_unused();
  if (!reason.empty()) audit::note_copy_later(reason, bytes.size());
}

// Each step needs spare addresses for its own size alone, but stays a mapping of its own.
bool MappedFile::move_to_anonymous_pages(int descriptor) {
  constexpr size_t kLargestStep = 32 * kMiB, kSmallestStep = kMiB;
  for (size_t most = kLargestStep; moved_out_ < pages_.size();) {
    if (most < kSmallestStep) return false;
    const size_t step = std::min(most, pages_in_file().size());
    char* const target = const_cast<char*>(pages_in_file().begin);
    void* copy = mmap(nullptr, step, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) {
      most /= 2;
      continue;
    }
    bool is_copied = true;
    if (descriptor >= 0 && is_unwritten(ByteRange::at(target, step))) {
      const auto needed = std::min<ssize_t>(step, bytes.end - target);
      const ssize_t read = pread(descriptor, copy, step, static_cast<off_t>(offset_ + moved_out_));
      is_copied = read >= needed;
    } else {
      std::memcpy(copy, target, step);
    }
    if (!is_copied || !move_pages_to(static_cast<char*>(copy), step, target)) {
      return munmap(copy, step), false;
    }
    moved_out_ += step;
  }
  return true;
}

// A reader that passes no door must not go on with other values.
void MappedFile::lose(Place why) {
  place_ = why;
  unlink();
  lost_mappings.insert(lost_mappings.end(), *this);
  ++lost_count_;
  if (is_ours) mprotect(const_cast<char*>(pages_.begin), pages_.size(), PROT_NONE);
}

void MappedFile::refuse_if_lost(const void* address) {
  const std::lock_guard lock(mutex_for(Lock::Files));
  for (const MappedFile& lost : lost_mappings) {
    if (!lost.bytes.contains(ByteRange::at(address, 1))) continue;
    const std::string what = "This tensor has lost its values: it was mapped from " +
                             lost.file_->path() + ", which was opened for writing ";
    TORCH_CHECK_WITH(OutOfMemoryError, lost.place_ != Place::LostForMemory, what,
                     "when neither memory nor a disk had room for a copy. Free some memory, and "
                     "load the tensor again.");
    TORCH_CHECK(false, what,
                "and changed before this process could copy it. The writer waits only for "
                "/proc/sys/fs/lease-break-time seconds. Load the tensor again.");
  }
}

// A driver that pins would go on reading the file's pages after the lease has been broken. A write
// to our own mapping passes separate() first, which replaces the pages.
bool MappedFile::prepare_for_driver(bool pins) {
  const std::lock_guard lock(mutex_for(Lock::Files));
  if (has_left()) return true;
  if (!is_ours || (pins && SourceFile::kIsLeased)) return false;
  const ByteRange pages = pages_in_file();
  return is_read_only_ = mprotect(const_cast<char*>(pages.begin), pages.size(), PROT_READ) == 0;
}

}  // namespace unimem
