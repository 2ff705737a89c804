#include "storage/mapped_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#ifdef __linux__
#include <signal.h>
#include <sys/syscall.h>
#else
#include <libproc.h>
#include <sys/clonefile.h>
#endif

#include <cstring>
#include <filesystem>
#include <fstream>
#include <future>
#include <thread>

#include "base/audit.h"
#include "base/locks.h"
#include "base/torch_internals.h"
#include "pool/pages.h"

namespace unimem {
namespace {

constexpr std::string_view kFileChanges = "mapped file is about to be written";
constexpr std::string_view kFileUnwatched = "mapped file could change unseen";
// Well below the system's default limits, which the program needs too.
constexpr size_t kMostFiles = 128, kMostFileMappings = 16384;

std::atomic<size_t> file_mappings{0};

ByteRange pages_around(ByteRange bytes) {
  const size_t page = base_page_size(), lead = reinterpret_cast<uintptr_t>(bytes.begin) % page;
  return ByteRange::at(bytes.begin - lead, round_up(lead + bytes.size(), page));
}

// Whether every page still is the file's own, and no private copy.
bool is_unwritten(ByteRange pages) {
  const size_t page = base_page_size(), count = pages.size() / page;
#ifdef __linux__
  std::vector<uint64_t> entries(count);
  const int table = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  const auto size = static_cast<ssize_t>(count * sizeof(uint64_t));
  const auto first = reinterpret_cast<uintptr_t>(pages.begin) / page * sizeof(uint64_t);
  const bool known = pread(table, entries.data(), size, static_cast<off_t>(first)) == size;
  close(table);
  // The top three bits say: present, swapped out, a file's.
  return known && std::ranges::all_of(entries, [](uint64_t entry) {
           return entry >> 62 == 0 || (entry >> 61 & 1);
         });
#else
  std::vector<char> entries(count);
  return mincore(pages.begin, pages.size(), entries.data()) == 0 &&
         std::ranges::none_of(entries, [](char entry) {
           return entry & (MINCORE_COPIED | MINCORE_ANONYMOUS | MINCORE_PAGED_OUT);
         });
#endif
}

}  // namespace

// The file behind one of torch's mappings. Guarded by Lock::Files.
struct OpenFile : c10::IntrusiveListHook, std::enable_shared_from_this<OpenFile> {
  static c10::IntrusiveList<OpenFile>& all;

  explicit OpenFile(c10::StorageImpl& storage)
      : whole(c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim(
            (c10::raw::intrusive_ptr::make_weak(&storage)))) {}
  ~OpenFile() {
    const std::lock_guard lock(mutex_for(Lock::Files));
    if (is_linked()) unlink();
    give_up();
  }

  // Null if it could change unseen. `spare` must die after the lock is released.
  static std::shared_ptr<OpenFile> behind(c10::StorageImpl& whole,
                                          std::shared_ptr<OpenFile>& spare) {
    size_t count = 0;
    for (OpenFile& file : all) {
      count += file.for_mapping >= 0;
      if (internals::target_of(file.whole) != &whole || file.for_mapping < 0) continue;
      if ((spare = file.weak_from_this().lock())) return spare;
    }
    spare = std::make_shared<OpenFile>(whole);
    struct stat status;
    if (count >= kMostFiles || !spare->open_behind(whole.data()) ||
        fstat(spare->for_mapping, &status) != 0 ||
        static_cast<size_t>(status.st_size) < whole.nbytes()) {
      return nullptr;
    }
    all.insert(all.end(), *spare);
    return spare;
  }

  void give_up() {
#ifdef __linux__
    if (for_lease >= 0) fcntl(for_lease, F_SETLEASE, F_UNLCK);
#endif
    for (int* descriptor : {&for_mapping, &for_lease}) {
      if (*descriptor >= 0) close(std::exchange(*descriptor, -1));
    }
  }

#ifdef __linux__
  // By the system's name for the mapping: torch's may be relative, or another file's by now.
  bool open_behind(const void* address) {
    std::ifstream maps("/proc/self/maps");
    for (std::string line; std::getline(maps, line);) {
      uintptr_t start = 0, inode = 0;
      int path = 0;
      std::sscanf(line.c_str(), "%lx-%*x %*s %*x %*s %lu %n", &start, &inode, &path);
      if (start != reinterpret_cast<uintptr_t>(address)) continue;
      for_mapping = open(line.c_str() + path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
      struct stat status;
      if (fstat(for_mapping, &status) != 0 || status.st_ino != inode) return false;
      return (for_lease = new_lease()) >= 0;
    }
    return false;
  }

  // A lease lasts as long as anything refers to its descriptor's file, so that one is not mapped.
  int new_lease() const {
    const std::string path = "/proc/self/fd/" + std::to_string(for_mapping);
    const int lease = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (lease < 0 || (send_signals_here(lease) && fcntl(lease, F_SETLEASE, F_RDLCK) == 0)) {
      return lease;
    }
    return close(lease), -1;
  }

  // The default signal, SIGIO, would end the process. SIGURG does nothing if it goes astray.
  static bool send_signals_here(int lease) {
    if (watcher == 0) {
      std::promise<pid_t> started;
      std::future<pid_t> thread = started.get_future();
      std::thread(watch_leases, std::move(started)).detach();
      watcher = thread.get();
    }
    const f_owner_ex owner{F_OWNER_TID, watcher};
    return fcntl(lease, F_SETSIG, SIGURG) == 0 && fcntl(lease, F_SETOWN_EX, &owner) == 0;
  }

  static void watch_leases(std::promise<pid_t> started) {
    sigset_t signals;
    sigfillset(&signals);
    pthread_sigmask(SIG_SETMASK, &signals, nullptr);
    started.set_value(static_cast<pid_t>(syscall(SYS_gettid)));
    sigemptyset(&signals);
    sigaddset(&signals, SIGURG);
    for (;; sigwaitinfo(&signals, nullptr)) {
      const std::lock_guard lock(mutex_for(Lock::Files));
      for (OpenFile& file : all) {
        if (file.for_mapping < 0 || fcntl(file.for_lease, F_GETLEASE) == F_RDLCK) continue;
        for (MappedFile& mapping : file.mappings) {
          // The writer goes on in any case, and the values would change in silence.
          if (mapping.leave_file_locked(kFileChanges)) continue;
          std::fputs("unimem: no memory to keep tensors whose file is being written.\n", stderr);
          std::abort();
        }
        file.give_up();
      }
    }
  }

  // A child needs leases of its own, with no moment in between.
  static void before_fork() {
    for (OpenFile& file : all) file.for_child = file.for_mapping < 0 ? -1 : file.new_lease();
  }

  static void after_fork(bool in_child) {
    if (in_child) watcher = 0;
    for (OpenFile& file : all) {
      if (in_child) std::swap(file.for_lease, file.for_child);
      if (file.for_child >= 0) close(file.for_child);
      if (in_child && file.for_mapping >= 0) send_signals_here(file.for_lease);
    }
  }

  static inline pid_t watcher = 0;
#else
  bool open_behind(const void* address) {
    char path[PROC_PIDPATHINFO_MAXSIZE] = {};
    if (proc_regionfilename(getpid(), reinterpret_cast<uint64_t>(address), path, sizeof(path)) <=
        0) {
      return false;
    }
    std::string folder = std::filesystem::temp_directory_path() / "unimem-XXXXXX";
    if (!mkdtemp(folder.data())) return false;
    const std::string clone = folder + "/clone";
    if (clonefile(path, clone.c_str(), 0) == 0)
      for_mapping = open(clone.c_str(), O_RDONLY | O_CLOEXEC);
    std::filesystem::remove_all(folder);
    return for_mapping >= 0;
  }
#endif

  const c10::weak_intrusive_ptr<c10::StorageImpl> whole;
  int for_mapping = -1, for_lease = -1, for_child = -1;
  c10::IntrusiveList<MappedFile> mappings;
};

c10::IntrusiveList<OpenFile>& OpenFile::all = *new c10::IntrusiveList<OpenFile>();

MappedFile::MappedFile(ByteRange bytes, bool is_ours)
    : bytes(bytes), is_ours(is_ours), pages_(pages_around(bytes)) {
  file_mappings += is_ours;
}

MappedFile::~MappedFile() {
  if (const std::lock_guard lock(mutex_for(Lock::Files)); is_linked()) unlink();
  if (is_ours) munmap(const_cast<char*>(pages_.begin), pages_.size());
  file_mappings -= is_ours;
}

std::shared_ptr<MappedFile> MappedFile::map_again(c10::StorageImpl& whole, ByteRange bytes) {
  const ByteRange pages = pages_around(bytes);
  if (file_mappings >= kMostFileMappings || !is_unwritten(pages)) return nullptr;
  std::shared_ptr<OpenFile> spare;
  const std::lock_guard lock(mutex_for(Lock::Files));
  if (!OpenFile::behind(whole, spare)) return nullptr;
  void* base = mmap(nullptr, pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE,
                    spare->for_mapping, pages.begin - static_cast<const char*>(whole.data()));
  if (base == MAP_FAILED) return nullptr;
  const char* begin = static_cast<char*>(base) + (bytes.begin - pages.begin);
  auto mapping = std::make_shared<MappedFile>(ByteRange::at(begin, bytes.size()), true);
  spare->mappings.insert(spare->mappings.end(), *mapping);
  mapping->file_ = spare;
  return mapping;
}

std::shared_ptr<MappedFile> MappedFile::guard(c10::StorageImpl& whole, ByteRange bytes) {
  auto mapping = std::make_shared<MappedFile>(bytes, false);
  std::shared_ptr<OpenFile> spare;
  std::unique_lock lock(mutex_for(Lock::Files));
  if (OpenFile::behind(whole, spare) && spare->for_lease >= 0) {
    spare->mappings.insert(spare->mappings.end(), *mapping);
    mapping->file_ = spare;
    return mapping;
  }
  lock.unlock();
  audit::note_copy(kFileUnwatched, bytes.size());
  mapping->leave_file({});
  return mapping;
}

void MappedFile::copy_out(ByteRange from, void* to) {
  constexpr size_t kStep = 2 * kMiB;
  for (size_t done = 0, step; done < from.size(); done += step) {
    step = std::min(kStep, from.size() - done);
    std::memcpy(static_cast<char*>(to) + done, from.begin + done, step);
    const ByteRange pages = pages_around(ByteRange::at(from.begin + done, step));
    const std::lock_guard lock(mutex_for(Lock::Files));
    if (is_ours && !has_left_) madvise(const_cast<char*>(pages.begin), pages.size(), MADV_DONTNEED);
  }
}

void MappedFile::leave_file(std::string_view reason) {
  const std::lock_guard lock(mutex_for(Lock::Files));
  TORCH_CHECK_WITH(OutOfMemoryError, leave_file_locked(reason), "unimem has no memory for ",
                   bytes.size(), " bytes that have to leave their mapped file. Free some tensors.");
}

bool MappedFile::leave_file_locked(std::string_view reason) {
  if (has_left_) return true;
  const size_t size = pages_.size();
  void* copy = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (copy == MAP_FAILED) return false;
  std::memcpy(copy, pages_.begin, size);
  if (!move_pages_to(static_cast<char*>(copy), size, const_cast<char*>(pages_.begin))) {
    return munmap(copy, size), false;
  }
  if (!reason.empty()) audit::note_copy_later(reason, bytes.size());
  return has_left_ = true;
}

// A driver that pins would go on reading the file's pages after the lease has been broken. A write
// to our own mapping passes separate() first, which replaces the pages.
bool MappedFile::prepare_for_driver(bool pins) {
  const std::lock_guard lock(mutex_for(Lock::Files));
  return has_left_ || (is_ours && !(pins && file_->for_lease >= 0) &&
                       mprotect(const_cast<char*>(pages_.begin), pages_.size(), PROT_READ) == 0);
}

bool tells_written_pages() {
#ifdef __linux__
  const int table = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  return table >= 0 && close(table) == 0;
#else
  return true;
#endif
}

// The advice loses nothing of a file's page. Linux drops it at once, and macOS when it needs room.
void drop_file_pages(ByteRange bytes) {
  const ByteRange inside = whole_pages_in(bytes, base_page_size());
  if (inside.size() > 0 && is_unwritten(inside)) {
    madvise(const_cast<char*>(inside.begin), inside.size(), MADV_DONTNEED);
  }
}

void register_mapped_files() {
#ifdef __linux__
  while_forking(Lock::Files, &OpenFile::before_fork, &OpenFile::after_fork);
#endif
}

}  // namespace unimem
