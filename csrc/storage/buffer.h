// The one record of who owns moved bytes.
//
// Note [Storages hold a range of a Buffer]
// resize_() and share_memory_() swap a storage's data pointer and free the old one, so a move that
// merely held the source's storage would dangle. The first move therefore puts the source's deleter
// into a Buffer. From then on the source, and each storage that a move makes, is a Holder of a
// range of it, and the last to go frees the bytes.
//
// Holders that overlap are either all lazy or all sharing. A lazy holder stands for a copy that has
// not been made, and storage/relocation.h makes it before any of them is written. Sharing holders
// see each other's writes.
#pragma once

#include <c10/core/Storage.h>
#include <c10/util/IntrusiveList.h>

#include <thread>
#include <vector>

#include "base/byte_range.h"
#include "base/locks.h"
#include "base/pending.h"
#include "base/torch_internals.h"
#include "pool/mapping_slots.h"
#include "storage/use_times.h"

namespace unimem {

struct Buffer;
struct GpuBlock;
class MappedFile;

using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

inline c10::Storage another_reference(c10::StorageImpl& storage) {
  return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage);
}

// Guards every Buffer, Holder and Use. A function that takes one needs it locked. No strong
// reference to a storage may be taken or dropped meanwhile, since that can take the GIL.
class Ownership {
 public:
  Ownership() {}
  struct HeldByFork {};
  explicit Ownership(HeldByFork) : lock_() {}

  void lock() { lock_.lock(); }
  void unlock() {
    lock_.unlock();
    dying_.clear();
  }
  // For a GPU's block: its allocator may take the GIL to record the free.
  void drop_later(c10::intrusive_ptr<c10::intrusive_ptr_target> last) const {
    dying_.push_back(std::move(last));
  }

 private:
  mutable std::vector<c10::intrusive_ptr<c10::intrusive_ptr_target>> dying_;
  std::unique_lock<std::mutex> lock_{mutex_for(Lock::Ownership)};
};

enum class Origin : uint8_t {
  Private,  // Nothing but its holders, and their counted exports, reaches the bytes.
  Foreign,  // An array, a library or another process may.
  File,     // They are our own mapping of a file, and have not been written.
};

// Positions in the GPU's queue: after the last kernel or copy on some bytes, and after the last
// that writes them. See Note [A use ends at its fence].
struct QueuedUses {
  uint64_t until = 0, written_until = 0;
};

// The device of a holder that stands for a stock GPU's storage. See native/move.h.
inline const c10::Device kNativeHolder(c10::kMeta);
// Set when a Buffer with such a holder has lost another.
inline std::atomic<bool> may_natives_be_alone{false};

// The context of a storage's data pointer.
struct Holder : c10::IntrusiveListHook {
  Holder(ByteRange range, c10::Device device) : range(range), device(device) {}

  bool on_host() const { return device.is_cpu(); }
  bool is_native() const { return device.is_meta(); }

  Buffer* buffer = nullptr;
  const ByteRange range;
  const c10::Device device;
  std::optional<WeakStorage> storage;  // Empty for a GPU's alias, which cannot be given new bytes.
  bool shares = false;
  bool alone = false;              // It is known to overlap no other holder.
  bool is_copy = false;            // A lazy move made it, so it is no part of any shared memory.
  bool only_reads = false;         // It is ours, never written, and so not watched.
  bool is_counted = true;          // In its device's statistics.
  bool says_it_is_pinned = false;  // As the copy of a non-blocking move to the host would be.
  bool is_address_known = false;   // The program has a native one's.
  std::optional<pending::UnseenWork> given_address;  // See Note [A given address lasts].
  // The threads that its write hook has run on. See Note [torch clears the hook afterwards].
  std::thread::id writer;
  bool has_many_writers = false;
  // See storage/gpu_blocks.h.
  bool is_evicted = false, has_streamed = false, has_met_empty_cache = false;
  GpuBlock* replica = nullptr;  // It holds a reference.
  UseTimes uses;
  size_t looked_up = 0;  // The bytes that lookups have read from it in place.
};

struct Buffer : c10::IntrusiveListHook {
  struct OnDevice {
    c10::DeviceIndex index;
    size_t held = 0;     // The sum of its holders' sizes.
    size_t counted = 0;  // In its statistics.
  };

  Buffer(ByteRange range, Origin origin) : range(range), origin(origin) {}

  // These die from the bottom up. See Note [Mappings die before their bytes].
  internals::DeleterContext original{nullptr, nullptr};
  std::shared_ptr<MappedFile> file;  // Keeps the bytes from a change to the file that they are in.
  MappingSlots mappings;

  const ByteRange range;
  Origin origin;
  c10::IntrusiveList<Holder> holders;  // The earliest first.
  size_t holder_count = 0, holders_on_host = 0, native_holders = 0;
  c10::SmallVector<OnDevice, 1> on_devices;
  std::optional<c10::DeviceIndex> heap;         // If it is a block of the pool.
  std::optional<c10::DeviceIndex> counted_in;   // If it wraps another's block, as a result may.
  bool has_twins = false, is_observed = false;  // See Note [Two lazy CPU tensors are observed].
  // See Note [Inputs that come and go are copied].
  bool leaves_vacancy = false, has_met_engine = false;
  bool is_pinned = false;  // See Note [A pinned block is found by its context].
  bool has_replicas = false;
  bool is_written_back = false;    // Its last writer was an eviction, on the stream of uploads.
  uint64_t writes = 0;             // Grows with each that could make a replica stale.
  bool mapped = false;             // A GPU has been given bytes that we must keep for it.
  bool is_mapped_in_file = false;  // Its mappings were made of a file's pages.
  QueuedUses queued;
};

// The deleter of a data pointer whose context is a Holder.
void release_holder(void* holder);

// Null unless the storage's bytes have a Buffer.
Holder* holder_of(const Ownership&, c10::StorageImpl& storage);
// False only if holder_of() would be null. The caller must not hold the lock.
bool may_have_holder(c10::StorageImpl& storage);

// The storage's holder, of a new Buffer if it had none. `origin` is for that. The storage must have
// bytes, and not be one of torch's own lazy clones. recount() has to follow.
Holder& ensure_holder(const Ownership&, const c10::Storage& storage, Origin origin);

// A new holder of some of the bytes. recount() has to follow.
Holder& add_holder(const Ownership&, Buffer& buffer, ByteRange range, c10::Device device);
// A data pointer that owns `holder`. It must not die before the lock is released.
c10::DataPtr pointer_to(Holder& holder);

// Brings the devices' statistics in line with the holders.
void recount(const Ownership&, Buffer& buffer);
// Takes a device's holder out of those, or puts it back. A null or host one is left alone.
void set_counted(const Ownership&, Holder* holder, bool is_counted);

// Caps the overlap scan. Without it, writing each of n moved rows would take O(n²).
constexpr size_t kMostHoldersCompared = 4096;

// Whether the holder overlaps no other. It may say no of one among thousands.
bool is_alone(const Ownership&, Holder& holder);

// For code that holds the lock, or runs while a fork holds every lock.
c10::IntrusiveList<Buffer>& all_buffers_unsafe();

// The data pointer that the Buffer took over, without its ownership.
struct Original {
  explicit Original(const Buffer& buffer)
      : pointer(const_cast<char*>(buffer.range.begin), buffer.original.get(),
                buffer.original.get_deleter(), c10::kCPU) {}
  ~Original() { pointer.release_context(); }

  c10::DataPtr pointer;
};

// The bytes outside the pool that a device's tensors hold, in order. Those that overlap are joined.
std::vector<ByteRange> adopted_ranges(c10::Device device);

}  // namespace unimem
