// Work that runs beside the engine's stream, as a collective does.
//
// The engine's stream waits for it when the program says so, and in any case before anything uses
// one of its storages. Until then it overlaps with kernels, and the host's waits leave it out: a
// receive may not end before this rank has sent.
#pragma once

#include <c10/core/Storage.h>

#include <functional>
#include <memory>
#include <vector>

namespace unimem {

class Engine;

struct SideWork {
  Engine& engine;
  std::vector<c10::Storage> storages;  // The unimem ones that it uses, and their aliases.
  std::function<void()> block_stream;  // Has the current stream wait for it.
};

void add_side_work(std::shared_ptr<SideWork> work);

// These have the engine's stream wait. They cost one load if there is no such work.
void join_side_work();
void join_side_work(const SideWork* work);
void join_side_work(const c10::StorageImpl& storage);

// For a forked child, which has no such streams.
void forget_side_work();

}  // namespace unimem
