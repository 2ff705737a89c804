#include "storage/file_pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>
#ifdef __linux__
#include <sys/ioctl.h>
#else
#include <libproc.h>
#endif

#include <climits>
#include <cstdio>
#include <fstream>
#include <span>

#include "pool/pages.h"

namespace unimem {

ByteRange pages_around(ByteRange bytes) {
  const size_t page = base_page_size(), lead = reinterpret_cast<uintptr_t>(bytes.begin) % page;
  return ByteRange::at(bytes.begin - lead, round_up(lead + bytes.size(), page));
}

// The advice loses nothing of a file's page. Linux drops it at once, and macOS when it needs room.
void drop_file_pages(ByteRange bytes) {
  const ByteRange inside = whole_pages_in(bytes, base_page_size());
  if (inside.size() > 0 && is_unwritten(inside)) {
    madvise(const_cast<char*>(inside.begin), inside.size(), MADV_DONTNEED);
  }
}

#ifdef __linux__
namespace {

constexpr const char* kPageMap = "/proc/self/pagemap";

// Linux's struct procmap_query, which older headers lack.
struct MappingQuery {
  uint64_t size, flags, address, start, end, protection, page_size, offset, inode;
  uint32_t major, minor, name_size, build_id_size;
  uint64_t name, build_id;
};

}  // namespace

bool tells_written_pages() {
  const int table = open(kPageMap, O_RDONLY | O_CLOEXEC);
  return table >= 0 && close(table) == 0;
}

bool is_unwritten(ByteRange pages) {
  const size_t page = base_page_size(), end = reinterpret_cast<uintptr_t>(pages.end) / page;
  const int table = open(kPageMap, O_RDONLY | O_CLOEXEC);
  if (table < 0) return false;
  // The top three bits say: present, swapped out, a file's.
  const auto is_the_files = [](uint64_t entry) { return entry >> 62 == 0 || (entry >> 61 & 1); };
  uint64_t room[1024];
  bool unwritten = true;
  for (size_t next = end - pages.size() / page; unwritten && next < end; next += std::size(room)) {
    const std::span<uint64_t> entries(room, std::min(std::size(room), end - next));
    unwritten =
        pread(table, room, entries.size_bytes(), static_cast<off_t>(next * sizeof(*room))) ==
            static_cast<ssize_t>(entries.size_bytes()) &&
        std::ranges::all_of(entries, is_the_files);
  }
  close(table);
  return unwritten;
}

FileName file_mapped_at(const void* start) {
  char name[PATH_MAX] = {};
  MappingQuery query{};
  query.size = sizeof(query);
  query.address = reinterpret_cast<uintptr_t>(start);
  query.name = reinterpret_cast<uintptr_t>(name);
  query.name_size = sizeof(name);
  const int list = open("/proc/self/maps", O_RDONLY | O_CLOEXEC);
  if (list < 0) return {};
  const bool is_answered = ioctl(list, _IOWR('f', 17, MappingQuery), &query) == 0;
  close(list);
  if (is_answered) return {name, query.inode};

  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    unsigned long first = 0, inode = 0;
    int path = 0;
    std::sscanf(line.c_str(), "%lx-%*x %*s %*x %*s %lu %n", &first, &inode, &path);
    if (first == query.address) return {line.substr(path), inode};
  }
  return {};
}
#else
bool tells_written_pages() {
  return true;
}

bool is_unwritten(ByteRange pages) {
  const auto is_private = [](char entry) {
    return (entry & (MINCORE_COPIED | MINCORE_ANONYMOUS | MINCORE_PAGED_OUT)) != 0;
  };
  char room[1024];
  const size_t page = base_page_size();
  for (size_t done = 0, step; done < pages.size(); done += step) {
    step = std::min(sizeof(room) * page, pages.size() - done);
    if (mincore(pages.begin + done, step, room) != 0 ||
        std::any_of(room, room + step / page, is_private)) {
      return false;
    }
  }
  return true;
}

FileName file_mapped_at(const void* start) {
  proc_regionwithpathinfo region{};
  const auto address = reinterpret_cast<uint64_t>(start);
  constexpr int kSize = sizeof(region);
  if (proc_pidinfo(getpid(), PROC_PIDREGIONPATHINFO, address, &region, kSize) != kSize ||
      region.prp_prinfo.pri_address > address) {
    return {};
  }
  return {region.prp_vip.vip_path, region.prp_vip.vip_vi.vi_stat.vst_ino};
}
#endif

}  // namespace unimem
