#include "storage/source_file.h"

#include <sys/mman.h>
#include <sys/resource.h>

#include <unordered_map>

namespace unimem {
namespace {

// A record's weak reference keeps any other storage from the address of its key.
auto& source_files =
    *new std::unordered_map<const c10::StorageImpl*, std::shared_ptr<SourceFile>>();
size_t source_files_after_sweep = 0;

}  // namespace

SourceFile::SourceFile(c10::StorageImpl& whole)
    : source_(ByteRange::at(whole.data(), whole.nbytes())),
      whole_(c10::weak_intrusive_ptr<c10::StorageImpl>::reclaim(
          c10::raw::intrusive_ptr::make_weak(&whole))) {}

std::shared_ptr<SourceFile> SourceFile::behind(c10::StorageImpl& whole) {
  if (source_files.size() > 2 * source_files_after_sweep) {
    std::erase_if(source_files, [](const auto& entry) { return entry.second->whole_.expired(); });
    source_files_after_sweep = source_files.size();
  }
  const auto found = source_files.find(&whole);
  const bool is_known = found != source_files.end() && found->second->source_.begin == whole.data();
  return is_known ? found->second
                  : source_files.insert_or_assign(&whole, make(whole)).first->second;
}

void SourceFile::add(MappedFile& mapping, size_t offset) {
  mapping.file_ = shared_from_this();
  mapping.offset_ = offset;
  mappings_.insert(mappings_.end(), mapping);
}

// A file takes one of the program's descriptors on macOS. On Linux it takes two during a fork.
size_t SourceFile::most_open_files() {
  rlimit files{};
  getrlimit(RLIMIT_NOFILE, &files);
  return files.rlim_cur / 4;
}

const char* SourceFile::map_from(int descriptor, size_t offset, size_t size, const char*& refusal) {
  void* base = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_NORESERVE, descriptor,
                    static_cast<off_t>(offset));
  if (base != MAP_FAILED) return static_cast<const char*>(base);
  refusal = "the system refuses another mapping (ulimit -v, vm.max_map_count)";
  return nullptr;
}

}  // namespace unimem
