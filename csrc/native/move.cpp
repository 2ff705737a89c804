#include "native/move.h"

#include <ATen/Context.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <unistd.h>

#include "base/pending.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "mapping/locate.h"
#include "native/record.h"
#include "native/writes.h"
#include "pool/pool.h"
#include "residency/link.h"
#include "storage/file_pages.h"
#include "storage/holders.h"
#include "storage/mapped_file.h"
#include "storage/pinned.h"

namespace unimem::native {
namespace {

bool has_the_program_pinned(Engine& engine, const void* address) {
  return engine.device().is_cuda() && at::globalContext().isPinnedPtr(address, c10::kCUDA) &&
         !is_registered_by_us(address);
}

const char* reason_to_copy(Engine& engine, c10::StorageImpl& source, const void* first) {
  if (!is_aligned(first)) return "the source is off the 16-byte boundary of a copy";
  const bool is_pinned = is_from_pinned_allocator(source) || has_the_program_pinned(engine, first);
  const Ownership lock;
  const Holder* holder = holder_of(lock, source);
  if (is_pinned || (holder && (holder->buffer->is_pinned || holder->says_it_is_pinned))) {
    return "the source is in pinned memory";
  }
  return pool::heap_of(first) ? "the source is in the unimem device's memory" : nullptr;
}

// A whole Buffer stays mapped while it lives, so that moving it again costs the driver nothing.
// A slice maps only itself, or it would pin the rest.
const char* map(Record& record) {
  const ByteRange range = record.holder().range;
  Buffer& buffer = *record.holder().buffer;
  const Mapper::Rules rules = record.engine->mapper().rules();
  const bool pins = !rules.sees_all_memory;
  record.is_mapped_in_file = pins && buffer.file && !buffer.file->has_left();
  if (buffer.file && !buffer.file->prepare_for_driver(pins))
    return "this driver cannot use a mapped file in place";
  if (const Ownership lock;
      pins && !buffer.mappings.empty() && !buffer.file && 2 * range.size() < buffer.range.size()) {
    return "small part of a larger buffer";
  }
  const std::shared_ptr<Mapping> mapping = map_range(*record.engine, range);
  if (!mapping->locate(range.begin)) return "the driver refused to map the bytes";
  record.mapping = mapping;
  if (mapping->is_our_registration() && range.contains(buffer.range)) {
    const Ownership lock;
    buffer.mappings.add(record.engine, mapping);
    buffer.leaves_vacancy = buffer.mapped = true;
  }
  return nullptr;
}

}  // namespace

Moved move(Engine& engine, const c10::Storage& source, size_t offset, size_t nbytes,
           bool may_have_lead) {
  const auto refuse = [](const char* reason) { return Moved{{}, 0, reason}; };
  c10::StorageImpl& impl = *source.unsafeGetStorageImpl();
  if (open_captures > 0) return refuse("a graph is being captured");
  if (const char* reason =
          reason_to_copy(engine, impl, static_cast<const char*>(impl.data()) + offset))
    return refuse(reason);
  prepare_move();
  const LazyCopy lazy = lazy_copy(source, offset, nbytes, kNativeHolder);
  if (lazy.refusal) return refuse(lazy.refusal);

  auto record = std::make_unique<Record>();
  record->bytes = std::move(internals::pointer_of(*lazy.storage.unsafeGetStorageImpl()));
  record->engine = &engine;
  record->process = getpid();
  record->streams.push_back(
      c10::impl::VirtualGuardImpl(engine.device().type()).getStream(engine.device()));
  if (const char* reason = map(*record)) return refuse(reason);
  const Holder& holder = record->holder();
  const auto [handle, lead] = *record->mapping->locate(holder.range.begin);
  // Only a checkpoint is worth an offset that a copy would not have.
  if (lead > 0 && !(may_have_lead && holder.buffer->file))
    return refuse("the source does not start on a page");
  record->lead = lead;

  Ownership lock;
  const uint64_t written_until = holder.buffer->queued.written_until;
  lock.unlock();
  pending::wait_for(written_until);
  const c10::Storage storage({}, lead + nbytes, c10::DataPtr(nullptr, engine.device()),
                             engine.allocator(), /*resizable=*/true);
  attach(std::move(record), storage, handle);
  watch_ops();
  return {storage, lead};
}

// A coherent GPU's driver takes a read of writable pages for a write, and has the system copy them.
// They could then not be dropped, and a neighbour in the same page would count as written. So that
// driver reads a piece of ours.
c10::Storage copy_from_file(Engine& engine, ByteRange bytes) {
  constexpr size_t kPiece = size_t{1} << 20;
  const c10::DeviceGuard on_its_device(engine.device());
  const c10::Storage copy({}, bytes.size(), engine.allocator(), /*resizable=*/true);
  std::vector<char> ours;
  for (size_t done = 0; done < bytes.size(); done += kPiece) {
    const ByteRange piece =
        ByteRange::at(bytes.begin + done, std::min(kPiece, bytes.size() - done));
    if (engine.mapper().rules().sees_all_memory) ours.assign(piece.begin, piece.end);
    const c10::Storage from =
        borrowed(ours.empty() ? piece.begin : ours.data(), piece.size(), c10::kCPU);
    copy_unseen(copy, done, from);
    drop_file_pages({piece.begin - std::min(done, kPiece), piece.end});
  }
  return copy;
}

}  // namespace unimem::native
