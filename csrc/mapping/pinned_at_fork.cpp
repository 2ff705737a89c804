#include "mapping/pinned_at_fork.h"

#include <sys/mman.h>

#include "base/left_in_parent.h"
#include "pool/state.h"
#include "storage/buffer.h"

namespace unimem {
#ifdef __linux__
namespace {

constexpr size_t kSmallestLeftOut = 256 * kKiB;

// These are used while a fork holds every lock.
auto& tensors_left_out = *new std::vector<ByteRange>();
auto& pages_left_out = *new std::vector<ByteRange>();

void leave_out(ByteRange bytes, bool is_in_use) {
  if (bytes.size() < kSmallestLeftOut) return;
  const ByteRange pages = whole_pages_in(bytes, base_page_size());
  if (madvise(const_cast<char*>(pages.begin), pages.size(), MADV_DONTFORK) != 0) return;
  pages_left_out.push_back(pages);
  if (is_in_use) tensors_left_out.push_back(bytes);
}

void before_fork() {
  if (left_in_parent) return;  // This is a child, where nothing is pinned.
  ska::flat_hash_map<const void*, bool> has_host_holder;
  for (Buffer& buffer : all_buffers_unsafe()) {
    const bool on_host = buffer.holders_on_host > 0 || buffer.origin == Origin::Foreign;
    if (buffer.heap) {
      has_host_holder[buffer.original.get()] = on_host;
    } else if (!on_host && !buffer.mappings.empty()) {
      leave_out(buffer.range, /*is_in_use=*/true);
    }
  }
  for (const Heap& heap : pool::state_unsafe().heaps) {
    heap.for_each_segment([&](const Segment& segment) {
      if (segment.hugetlb || segment.mappings.empty()) return;
      for (const Block* block = segment.first; block; block = block->next) {
        const auto known = has_host_holder.find(block->data);
        const bool on_host = known == has_host_holder.end() ? block->for_host : known->second;
        const bool is_in_use = block->requested > 0;
        if (!is_in_use || !on_host) leave_out(ByteRange::at(block->data, block->size), is_in_use);
      }
    });
  }
}

void after_fork(bool in_child) {
  for (const ByteRange& pages : std::exchange(pages_left_out, {})) {
    void* const first = const_cast<char*>(pages.begin);
    if (in_child) {
      mmap(first, pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1,
           0);
    } else {
      madvise(first, pages.size(), MADV_DOFORK);
    }
  }
  std::vector<ByteRange> tensors = std::exchange(tensors_left_out, {});
  if (!in_child || left_in_parent) return;
  std::ranges::sort(tensors, {}, &ByteRange::begin);
  left_in_parent = new std::vector(std::move(tensors));
  for (Buffer& buffer : all_buffers_unsafe()) {
    if (!is_left_in_parent(buffer.range.begin)) continue;
    [[maybe_unused]] void* const never_freed = buffer.original.release();
    new std::shared_ptr(buffer.file);
  }
}

}  // namespace

void keep_pinned_tensors_from_children() {
  const std::lock_guard lock(mutex_for(Lock::Engine));
  while_forking(Lock::Engine, &before_fork, &after_fork);
}
#else
void keep_pinned_tensors_from_children() {}
#endif

}  // namespace unimem
