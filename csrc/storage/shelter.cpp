#include "storage/shelter.h"

#ifdef __linux__
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "pool/pages.h"

namespace unimem::shelter {
namespace {

// Locks on these two bytes say who uses a shared shelter, and whose turn it is to fill it.
enum class Byte { Member, Turn };

struct flock lock_on(Byte byte, short type) {
  struct flock lock{};
  lock.l_type = type;
  lock.l_start = static_cast<off_t>(byte);
  lock.l_len = 1;
  return lock;
}

bool set_lock(int shelter, Byte byte, short type) {
  const struct flock lock = lock_on(byte, type);
  return fcntl(shelter, F_OFD_SETLK, &lock) == 0;
}

bool write_all(int shelter, ByteRange bytes, size_t offset) {
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t written =
        pwrite(shelter, bytes.begin + done, bytes.size() - done, static_cast<off_t>(offset + done));
    if (written <= 0) return false;
    done += written;
  }
  return true;
}

bool map_over(int shelter, ByteRange pages, size_t offset) {
  return mmap(const_cast<char*>(pages.begin), pages.size(), PROT_READ | PROT_WRITE,
              MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, shelter,
              static_cast<off_t>(offset)) != MAP_FAILED;
}

constexpr size_t kPagesInATurn = 1024;

// Behind the mirror, one byte for each page says whether the page is there.
bool fill_gaps(int shelter, size_t size, ByteRange pages, size_t offset) {
  const size_t page = base_page_size(), marks_offset = round_up(size, page) + offset / page;
  char marks[kPagesInATurn] = {};
  char* const end = marks + pages.size() / page;
  if (pread(shelter, marks, end - marks, static_cast<off_t>(marks_offset)) < 0) return false;
  for (char* gap = marks; (gap = std::find(gap, end, 0)) != end;) {
    const size_t first = gap - marks, count = std::find(gap, end, 1) - gap;
    std::fill_n(gap, count, 1);
    const ByteRange missing = ByteRange::at(pages.begin + first * page, count * page);
    if (!write_all(shelter, missing, offset + first * page) ||
        !write_all(shelter, ByteRange::at(gap, count), marks_offset + first)) {
      return false;
    }
  }
  return true;
}

}  // namespace

int in_memory() {
  constexpr unsigned kCloseOnExec = 1;
  return static_cast<int>(syscall(SYS_memfd_create, "unimem", kCloseOnExec));
}

int on_disk(const std::string& file) {
  constexpr int kFlags = O_TMPFILE | O_RDWR | O_CLOEXEC;
  if (const int shelter = open("/var/tmp", kFlags, 0600); shelter >= 0) return shelter;
  char folder[PATH_MAX] = {};
  file.copy(folder, std::min(file.rfind('/') + 1, sizeof(folder) - 1));
  return open(folder, kFlags, 0600);
}

bool move_in(int shelter, ByteRange pages, size_t offset) {
  return write_all(shelter, pages, offset) && map_over(shelter, pages, offset);
}

bool join(int shelter) {
  return set_lock(shelter, Byte::Member, F_RDLCK);
}

bool is_joined_by_others(int shelter) {
  struct flock other = lock_on(Byte::Member, F_WRLCK);
  return fcntl(shelter, F_OFD_GETLK, &other) == 0 && other.l_type != F_UNLCK;
}

// Taking turns only saves work, since every process would write the same bytes. So a process that
// is stopped in its turn is waited for only a second in all.
bool move_in_shared(int shelter, size_t size, ByteRange pages, size_t offset) {
  constexpr int kMostWaits = 1000;
  static int waits = 0;  // In a row. Lock::Files guards it.
  for (size_t done = 0, step; done < pages.size(); done += step) {
    step = std::min(kPagesInATurn * base_page_size(), pages.size() - done);
    bool has_turn;
    while (!(has_turn = set_lock(shelter, Byte::Turn, F_WRLCK)) && waits < kMostWaits) {
      ++waits, usleep(1000);
    }
    if (has_turn) waits = 0;
    const bool is_filled =
        fill_gaps(shelter, size, ByteRange::at(pages.begin + done, step), offset + done);
    set_lock(shelter, Byte::Turn, F_UNLCK);
    if (!is_filled) return false;
  }
  return map_over(shelter, pages, offset);
}

}  // namespace unimem::shelter
#endif
