// On Linux, a read lease holds up whoever would write the file.
// See Note [A file is used in place only while it cannot change]. The descriptors here are the
// keeper's, unless a comment says otherwise. See Note [The program never sees our descriptors].
#include "storage/source_file.h"

#ifdef __linux__
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/inotify.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <list>

#include "base/audit.h"
#include "base/locks.h"
#include "pool/pages.h"
#include "pool/system_memory.h"
#include "storage/keeper.h"
#include "storage/shelter.h"

namespace unimem {
namespace {

constexpr std::string_view kFileChanges = "mapped file is about to be written";

// The default signal, SIGIO, would end the process. SIGURG does nothing if it goes astray.
bool take_lease(int descriptor) {
  return fcntl(descriptor, F_SETSIG, SIGURG) == 0 && keeper::send_signals_to_watcher(descriptor) &&
         fcntl(descriptor, F_SETLEASE, F_RDLCK) == 0;
}

// Linux resets the signal when it takes a lease from a holder that was too slow.
bool has_timed_out(int lease) {
  return fcntl(lease, F_GETSIG) != SIGURG;
}

bool is_same_time(const timespec& a, const timespec& b) {
  return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

void close_if_open(int& descriptor) {
  if (descriptor >= 0) close(std::exchange(descriptor, -1));
}

// What can be taken before the system would kill a process for it.
size_t spare_memory() try {
  const SystemMemory memory = system_memory();
  return memory.available - std::min({memory.available, memory.total / 32, 128 * kMiB});
} catch (const std::bad_alloc&) {
  return 0;
}

}  // namespace

class LeasedFile final : public SourceFile {
 public:
  using SourceFile::SourceFile;

  const char* hold() override {
    if (lasting_refusal_) return lasting_refusal_;
    was_just_used_ = true;
    if (is_leased_) return nullptr;
    if (lease_ < 0 && open_files.size() >= most_open_files()) return kTooManyFiles;
    if (!keeper::start(&watch)) return "the system refuses a thread to watch mapped files";
    if (lease_ < 0) {
      if (const char* refusal = open_source()) return refusal;
    } else {
      keeper::run([&] { lease_again(); });
    }
    return is_leased_ ? nullptr : kUnwatched;
  }

  void release_if_unused() override {
    if (lease_ >= 0 && mappings_.empty() && !lingers_) close_source();
  }

  // A lease lasts as long as anything refers to its descriptor's file, so that one is not mapped.
  const char* map(size_t offset, size_t size, const char*& refusal) override {
    const int descriptor = keeper::reopen(lease_, O_RDONLY);  // In the program's table.
    if (descriptor < 0) return refusal = errno == EMFILE ? kNoDescriptor : kUnwatched, nullptr;
    const char* base = map_from(descriptor, offset, size, refusal);
    close(descriptor);
    return base;
  }

  // A child needs leases of its own, with no moment in between.
  static void before_fork() {
    is_forking = true;
    for_each_open([](LeasedFile& file) {
      file.stop_waiting_for_writer();
      if (!file.mappings_.empty() && !file.open_for_child()) {
        keeper::run([&] { file.save_mappings(); });  // The child shares these copies.
        file.stop_waiting_for_writer();
      }
      if (file.mappings_.empty()) file.close_source();
    });
  }

  static void after_fork(bool in_child) {
    if (in_child) take_over_in_child();
    for (const auto& file : open_files) {
      close_if_open(file->childs_lease_);
      close_if_open(file->childs_shelter_);
    }
    is_forking = false;
    if (saved_in_fork > 0) keeper::wake_watcher();
  }

 private:
  using Place = MappedFile::Place;
  using Clock = std::chrono::steady_clock;
  using Files = std::list<std::shared_ptr<LeasedFile>>;

  static constexpr std::chrono::milliseconds kTick{20};
  static constexpr std::chrono::seconds kLongestWaitForWriter{5};
  static constexpr int kMostReturns = 3;

  static inline Files& open_files = *new Files();
  // The audit's lock is held during a fork, so the watcher reports those copies afterwards.
  static inline bool is_forking = false;
  static inline size_t saved_in_fork = 0;

  // `visit` may close the file.
  static void for_each_open(c10::function_ref<void(LeasedFile&)> visit) {
    for (auto next = open_files.begin(); next != open_files.end();) {
      const std::shared_ptr<LeasedFile> file = *next++;
      visit(*file);
    }
  }

  // Opening and closing

  const char* open_source() {
    Files entry{std::static_pointer_cast<LeasedFile>(shared_from_this())};
    int error = name_.inode != 0 ? open_by_name() : ENOENT;
    if (error == ENOENT) {  // It may have been renamed.
      name_ = file_mapped_at(source_.begin);
      error = open_by_name();
    }
    if (error == EMFILE) return kNoDescriptor;
    if (error == EAGAIN || error == ENFILE || error == ENOMEM) return kUnwatched;
    if (error != 0) return lasting_refusal_ = kUnwatched;
    entry_ = entry.begin();
    open_files.splice(open_files.end(), entry);
    // A loop over rows would open and close the file for each.
    if ((lingers_ = ++times_opened_ > 2)) keeper::wake_watcher();
    return nullptr;
  }

  // Returns an errno, or 0.
  int open_by_name() {
    int error = 0;
    keeper::run([&] {
      struct stat status;
      lease_ = open(name_.path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOATIME);
      if (lease_ >= 0 && (fstat(lease_, &status) != 0 || status.st_ino != name_.inode)) {
        error = ENOENT;
      } else if (lease_ < 0 || !lease_again()) {
        error = errno;
      }
      if (error != 0) close_if_open(lease_);
    });
    return error;
  }

  bool lease_again() {
    if (!take_lease(lease_)) return false;
    struct stat status;
    is_leased_ =
        fstat(lease_, &status) == 0 && static_cast<size_t>(status.st_size) >= source_.size();
    if (is_leased_) return written_at_ = status.st_mtim, true;
    end_lease();
    return errno = EAGAIN, false;
  }

  void end_lease() {
    fcntl(lease_, F_SETLEASE, F_UNLCK);
    is_leased_ = false;
    close_if_open(shelter_);  // It mirrors the file as it was under this lease.
  }

  void close_source() {
    keeper::run([&] { end_lease(), close_if_open(lease_); });
    lingers_ = false;
    stop_waiting_for_writer();
    open_files.erase(entry_);
  }

  // The watcher

  static std::optional<std::chrono::milliseconds> watch() {
    const std::lock_guard lock(mutex_for(Lock::Files));
    if (saved_in_fork > 0) report(std::exchange(saved_in_fork, 0));
    bool has_more_to_do = false;
    for_each_open([&](LeasedFile& file) {
      if (file.is_leased_ && fcntl(file.lease_, F_GETLEASE) != F_RDLCK) {
        file.let_writer_in();
      } else if (file.waits_until_) {
        file.look_for_writers_end();
      }
      if (!std::exchange(file.was_just_used_, false)) file.lingers_ = false;
      file.release_if_unused();
      has_more_to_do |= file.lingers_ || file.waits_until_;
    });
    return has_more_to_do ? std::optional(kTick) : std::nullopt;
  }

  static void report(size_t nbytes) try {
    if (is_forking) return void(saved_in_fork += nbytes);
    audit::note_copy_later(kFileChanges, nbytes);
  } catch (const std::bad_alloc&) {  // The values matter more than their count.
  }

  void let_writer_in() {
    // Bytes in a shared shelter stay there, or the next writer would cost a copy in each process.
    const bool may_return = returns_ < kMostReturns && !has_relatives();
    save_mappings();
    if (may_return && !mappings_.empty()) {
      start_waiting_for_writer();
    } else {
      stop_waiting_for_writer();
    }
    end_lease();
  }

  // Saving the bytes

  bool has_relatives() const { return shelter_ >= 0 && shelter::is_joined_by_others(shelter_); }

  void save_mappings() {
    if (mappings_.empty()) return;
    size_t spare = spare_memory();
    const bool shares = has_relatives();
    for (auto next = mappings_.begin(); next != mappings_.end();) {
      MappedFile& mapping = *next;
      ++next;
      if (mapping.place_ != Place::InFile) continue;
      const bool is_saved = is_intact() && save(mapping, shares, spare);
      if (!is_intact()) {
        mapping.lose(Place::LostForTime);
      } else if (!is_saved) {
        mapping.lose(Place::LostForMemory);
      } else {
        mapping.place_ = mapping.is_ours ? Place::Away : Place::Left;
        report(mapping.bytes.size());
      }
    }
  }

  // Whether the file still has the bytes that it had when the lease was taken.
  bool is_intact() const { return !has_timed_out(lease_) || !has_new_time(); }

  bool has_new_time() const {
    struct stat status;
    return fstat(lease_, &status) != 0 || !is_same_time(status.st_mtim, written_at_);
  }

  // The bytes go to the first of these that takes them: the relatives' shelter, a disk if memory is
  // short, anonymous pages, and a shelter of their own if there are no addresses for those.
  bool save(MappedFile& mapping, bool shares, size_t& spare) {
    const auto to_shared_shelter = [&] {
      const ByteRange pages = mapping.pages_in_file();
      return is_unwritten(pages) && shelter::move_in_shared(shelter_, source_.size(), pages,
                                                            mapping.offset_ + mapping.moved_out_);
    };
    const auto to_own = [&](int shelter) {
      const bool is_moved = shelter >= 0 && shelter::move_in(shelter, mapping.pages_in_file(), 0);
      return close_if_open(shelter), is_moved;
    };
    const size_t size = mapping.pages_in_file().size();
    const bool fits = size <= spare;
    if (fits) spare -= size;
    const bool shares_first = shares && (fits || is_shelter_on_disk_);
    if (!shares_first || !to_shared_shelter()) {
      // With no disk, one copy in memory for all relatives is still the least.
      if (fits || !(to_own(shelter::on_disk(name_.path)) ||
                    (shares && !shares_first && to_shared_shelter()))) {
        if (mapping.move_to_anonymous_pages(lease_)) return true;
        if (!to_own(shelter::in_memory()) && !(fits && to_own(shelter::on_disk(name_.path)))) {
          return false;
        }
      }
    }
    mapping.moved_out_ = mapping.pages_.size();
    // A shelter's pages in torch's mapping would pass for the file's own.
    if (!mapping.is_ours) lasting_refusal_ = kWritten;
    return true;
  }

  // Returning to a file that was opened for writing, but not written

  void start_waiting_for_writer() {
    waits_until_ = Clock::now() + kLongestWaitForWriter;
    close_if_open(closings_);
    closings_ = inotify_init1(IN_CLOEXEC);
    inotify_add_watch(closings_, name_.path.c_str(), IN_CLOSE_WRITE);
  }

  // The times only say whether a comparison is worth making. `touch` sets both alike. A writer
  // that was refused and has done nothing will try again, and must find no new lease.
  void look_for_writers_end() {
    struct stat status;
    const bool is_touched = has_new_time();
    if (fstat(lease_, &status) != 0 || Clock::now() > *waits_until_ ||
        (is_touched && !is_same_time(status.st_atim, status.st_mtim))) {
      return stop_waiting_for_writer();
    }
    pollfd closed{closings_, POLLIN, 0};
    if (!is_leased_ && !((is_touched || poll(&closed, 1, 0) > 0) && lease_again())) return;
    ++returns_;
    int descriptor = keeper::reopen(lease_, O_RDONLY | O_NOATIME);
    for (MappedFile& mapping : mappings_) {
      // From here on a writer of the bytes takes them for the file's, and waits for our lock.
      Place away = Place::Away;
      if (!mapping.place_.compare_exchange_strong(away, Place::InFile)) continue;
      if (!has_bytes_of(mapping) || !map_back(mapping, descriptor)) mapping.place_ = Place::Left;
    }
    close_if_open(descriptor);
    stop_waiting_for_writer();
  }

  // False too as soon as another writer waits.
  bool has_bytes_of(const MappedFile& mapping) const {
    char room[64 * kKiB];
    const ByteRange bytes = mapping.bytes;
    const size_t first = mapping.offset_ + (bytes.begin - mapping.pages_.begin);
    for (size_t done = 0, step; done < bytes.size(); done += step) {
      step = std::min(sizeof(room), bytes.size() - done);
      if (pread(lease_, room, step, static_cast<off_t>(first + done)) !=
              static_cast<ssize_t>(step) ||
          std::memcmp(room, bytes.begin + done, step) != 0 ||
          fcntl(lease_, F_GETLEASE) != F_RDLCK) {
        return false;
      }
    }
    return true;
  }

  static bool map_back(MappedFile& mapping, int descriptor) {
    const int protection = mapping.is_read_only_ ? PROT_READ : PROT_READ | PROT_WRITE;
    if (descriptor < 0 || mmap(const_cast<char*>(mapping.pages_.begin), mapping.pages_.size(),
                               protection, MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, descriptor,
                               static_cast<off_t>(mapping.offset_)) == MAP_FAILED) {
      return false;
    }
    mapping.moved_out_ = 0;
    return true;
  }

  void stop_waiting_for_writer() {
    waits_until_.reset();
    if (closings_ >= 0) keeper::run([&] { close_if_open(closings_); });
    for (auto next = mappings_.begin(); next != mappings_.end();) {
      MappedFile& mapping = *next;
      ++next;
      if (mapping.has_left()) mapping.unlink();
    }
  }

  // Forks

  // Relatives share one shelter, so that a write to the file costs them one copy in all.
  bool open_for_child() {
    childs_lease_ = keeper::reopen(lease_, O_RDONLY | O_NOATIME);
    bool is_unbroken = false;  // Or the file may have changed before the child's lease.
    if (childs_lease_ >= 0 && take_lease(childs_lease_)) {
      keeper::run([&] { is_unbroken = fcntl(lease_, F_GETLEASE) == F_RDLCK; });
    }
    if (!is_unbroken) {
      return close_if_open(childs_lease_), false;
    }
    if (shelter_ < 0) {
      const bool fits = source_.size() <= spare_memory();
      keeper::run([&] {
        if (!fits) shelter_ = shelter::on_disk(name_.path);
        is_shelter_on_disk_ = shelter_ >= 0;
        if (shelter_ < 0) shelter_ = shelter::in_memory();
        shelter::join(shelter_);
      });
    }
    if (shelter_ >= 0) shelter::join(childs_shelter_ = keeper::reopen(shelter_, O_RDWR));
    return true;
  }

  static void take_over_in_child() {
    keeper::forget();
    saved_in_fork = 0;
    if (open_files.empty()) return;
    std::vector<int> inherited;
    for (const auto& file : open_files) {
      inherited.push_back(file->lease_ = file->childs_lease_);
      inherited.push_back(file->shelter_ = file->childs_shelter_);
    }
    const bool is_watched = keeper::start(&watch, inherited);
    for_each_open([&](LeasedFile& file) {
      if (is_watched && keeper::send_signals_to_watcher(file.childs_lease_)) return;
      keeper::run([&] { file.save_mappings(); });
      file.stop_waiting_for_writer();
      if (!is_watched)
        file.childs_lease_ = file.childs_shelter_ = -1;  // The next line closes them.
      file.close_source();
      close_if_open(file.childs_lease_), close_if_open(file.childs_shelter_);
    });
  }

  int lease_ = -1, shelter_ = -1;
  bool is_shelter_on_disk_ = false;
  int childs_lease_ = -1, childs_shelter_ = -1;  // In the program's table, during a fork.
  Files::iterator entry_;
  const char* lasting_refusal_ = nullptr;
  bool is_leased_ = false;
  timespec written_at_{};  // The file's time when the lease was taken.

  size_t times_opened_ = 0;
  bool lingers_ = false;  // The file stays open until a tick has passed with no move.
  bool was_just_used_ = false;

  std::optional<Clock::time_point> waits_until_;  // For a writer to close the file.
  int closings_ = -1;                             // Becomes readable when one has.
  int returns_ = 0;
};

std::shared_ptr<SourceFile> SourceFile::make(c10::StorageImpl& whole) {
  return std::make_shared<LeasedFile>(whole);
}

void register_mapped_files() {
  while_forking(Lock::Files, &LeasedFile::before_fork, &LeasedFile::after_fork);
}

}  // namespace unimem
#endif
