#include "storage/adopted.h"

#include "base/byte_range.h"
#include "base/locks.h"
#include "pool/history.h"
#include "pool/pool.h"

namespace unimem {
namespace {

using Weak = c10::weak_intrusive_ptr<c10::StorageImpl>;
auto& noted = *new std::vector<Weak>();  // Guarded by Lock::Ownership.

}  // namespace

void note_adopted(const c10::Storage& storage) {
  if (history::is_recording && !pool::heap_of(storage.data())) history::note_move(storage);
  const std::lock_guard lock(mutex_for(Lock::Ownership));
  while (!noted.empty() && noted.back().expired()) noted.pop_back();
  // Pruning only when full keeps this O(1) on average.
  if (noted.size() == noted.capacity()) {
    std::erase_if(noted, [](const Weak& entry) { return entry.expired(); });
    noted.reserve(2 * noted.size());
  }
  noted.push_back(storage.getWeakStorageImpl());
}

std::vector<ByteRange> adopted_ranges(c10::Device device) {
  std::unique_lock lock(mutex_for(Lock::Ownership));
  const std::vector<Weak> all = noted;
  lock.unlock();  // A strong reference to a storage can take the GIL.
  std::vector<ByteRange> ranges;
  for (const Weak& entry : all) {
    const auto storage = entry.lock();
    const std::lock_guard unchanged(mutex_for(Lock::Ownership));  // Another thread may resize it.
    if (!storage || storage->device() != device || pool::heap_of(storage->data())) continue;
    const auto* data = static_cast<const char*>(storage->data());
    if (data) ranges.push_back({data, data + storage->nbytes()});
  }
  std::sort(ranges.begin(), ranges.end(),
            [](ByteRange a, ByteRange b) { return a.begin < b.begin; });
  std::vector<ByteRange> apart;
  for (const ByteRange& range : ranges) {
    if (apart.empty() || range.begin >= apart.back().end) apart.push_back(range);
    apart.back().end = std::max(apart.back().end, range.end);
  }
  return apart;
}

}  // namespace unimem
