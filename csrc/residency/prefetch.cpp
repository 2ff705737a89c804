#include "residency/prefetch.h"

#include <c10/core/CachingDeviceAllocator.h>

#include "base/audit.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "mapping/locate.h"
#include "ordering/queue.h"
#include "ordering/side_work.h"
#include "residency/budget.h"
#include "residency/eviction.h"
#include "residency/link.h"
#include "storage/doors.h"
#include "storage/exposure.h"
#include "storage/ranking.h"

namespace unimem::residency {
namespace {

// Of the limit. More is taken for a model, and evicts nothing.
constexpr size_t kBatchIsOneIn = 16;

// From torch's cache for that stream, whose blocks no queued kernel can be using.
BlockRef block_of_second_stream(Engine& engine, size_t nbytes) {
  if (nbytes > budget::room(engine)) return {};
  c10::DataPtr bytes = budget::try_allocate(engine, nbytes, engine.second_stream());
  if (!bytes) return budget::release_cache(engine), BlockRef();
  dynamic_cast<c10::DeviceAllocator&>(*engine.allocator()).recordStream(bytes, *engine.stream());
  auto block = c10::make_intrusive<GpuBlock>(engine, std::move(bytes), nbytes, true);
  return block->mark = 0, block;
}

struct Upload {
  c10::Storage storage;
  Uses reading{storage, Intent::Read};
  BlockRef block = {};
};

// The copy's source and target stay in use until the engine's stream has been made to wait for it.
// From here on, another thread may end that use and give the storage other bytes.
void run_as_side_work(Engine& engine, const std::shared_ptr<Upload>& upload, Buffer& buffer,
                      const std::shared_ptr<c10::Event>& done) {
  const auto side = std::make_shared<SideWork>(engine, /*is_upload=*/true);
  side->block_stream = [&engine, done] { done->block(*engine.stream()); };
  side->is_done = [done] { return done->query(); };
  side->finish = [upload, &buffer] {
    const Ownership lock;
    note_queued_use(lock, buffer, Intent::Read);
    upload->reading.end(lock);
    lock.drop_later(std::move(upload->block));
  };
  side->add();
  upload->reading.hand_to(Ownership(), kCollective, side.get());
}

}  // namespace

void prefetch(Engine& engine, const c10::Storage& moved, bool is_on_side_stream) {
  c10::StorageImpl& storage = *moved.unsafeGetStorageImpl();
  const size_t nbytes = moved.nbytes();
  if (nbytes == 0 || possible_captures > 0 || !engine.second_stream()) return;
  const std::shared_ptr<Upload> upload(new Upload{moved});
  start_uses(upload->reading);
  Ownership lock;
  Holder* holder = holder_of(lock, storage);
  if (!holder || holder->replica) return;
  Buffer& buffer = *holder->buffer;
  if (!buffer.is_pinned) return;
  const Exposure exposure = watch_sharers(lock, storage);
  if (exposure.host_writes || exposure.others_write) return;
  const uint64_t writes = buffer.writes;
  const bool runs_beside = is_on_side_stream && pending::last_pinned_write <= pending::finished;
  lock.unlock();

  BlockRef& block = upload->block;
  if (ranking::is_on() && nbytes <= budget::limit(engine) / kBatchIsOneIn) {
    block = eviction::allocate_block(engine, nbytes, eviction::Filler::Upload);
  } else {
    block = runs_beside ? block_of_second_stream(engine, nbytes)
                        : eviction::block_if_it_fits(engine, nbytes);
  }
  if (!block) return;
  if (buffer.heap) pin(engine, storage);
  std::shared_ptr<c10::Event> done;
  if (runs_beside) {
    done = std::make_shared<c10::Event>(start_upload(storage.data(), *block, nbytes));
  } else {
    unimem::upload(storage.data(), *block, nbytes);
  }
  audit::note_crossing(audit::Crossing::FirstUpload, nbytes);
  lock.lock();
  buffer.mapped = true;  // See Note [Freed bytes may still be in use].
  note_queued_use(lock, buffer, Intent::Read);
  holder->uses.add_now();
  if (!holder->replica && buffer.writes == writes) set_replica(lock, *holder, block);
  lock.unlock();
  if (done) run_as_side_work(engine, upload, buffer, done);
}

}  // namespace unimem::residency
