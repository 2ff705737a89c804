#include "storage/host_views.h"

#include "base/locks.h"

namespace unimem {

void watch_host_view(const c10::Storage& view, Extent extent) {
  with_shared_bytes(view, [&](SharedBytes& bytes) {
    auto& views = bytes.host_views;
    // Pruning only when full keeps this O(1) on average.
    if (views.size() == views.capacity()) {
      std::erase_if(views, [](const auto& entry) { return entry.storage.expired(); });
      views.reserve(2 * views.size());
    }
    views.push_back({view.getWeakStorageImpl(), extent});
  });
}

bool write_reaches_host_view(const c10::Storage& storage, Extent written) {
  if (!is_shared(storage)) return false;
  // Examined after the lock is gone, since a strong reference to a storage can take the GIL.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> candidates;
  with_shared_bytes(storage, [&](SharedBytes& bytes) {
    std::erase_if(bytes.host_views, [&](const auto& view) {
      if (view.storage.expired()) return true;
      if (!view.extent.overlaps(written)) return false;
      candidates.push_back(view.storage);
      return true;
    });
  });
  // A view that was reallocated since has stopped sharing.
  return std::any_of(candidates.begin(), candidates.end(), [&](const auto& candidate) {
    const auto view = candidate.lock();
    const std::lock_guard unchanged(mutex_for(Lock::Ownership));
    return view && view->data() == storage.data();
  });
}

}  // namespace unimem
