// The fence of work that runs beside the engine's stream, as a collective does.
//
// The engine's stream waits for it when the program says so, and in any case before anything uses
// one of its storages. Until then it overlaps with kernels, and the host's waits leave it out: a
// receive may not end before this rank has sent.
#pragma once

#include <functional>

#include "storage/uses.h"

namespace unimem {

class Engine;

class SideWork final : public Collective {
 public:
  // An upload ends by itself, whatever other ranks do.
  explicit SideWork(Engine& engine, bool is_upload = false)
      : is_upload(is_upload), engine_(engine) {}

  // Lists it, until it has been joined or is found to be done.
  void add();
  void join() override;
  void end_if_done();
  bool is_in_open_batch() const;  // Of this thread.

  const bool is_upload;
  std::function<void()> block_stream = [] {};  // Has the current stream wait for it.
  std::function<bool()> is_done = [] { return false; };
  std::function<void()> finish;  // Hands its uses to the queue. It is called once.

 private:
  void end();

  Engine& engine_;
  const std::thread::id thread_ = std::this_thread::get_id();
  std::atomic<bool> is_ending_{false}, has_ended_{false};
};

bool has_open_batch();
// For when the GPU's library has started this thread's batch. It joins the works in that.
void end_batch();

// Whether a wait for the whole device might need this rank to go on.
bool has_collectives_in_flight();

// These cost one load if there is no such work.
void join_side_work();
void join_uploads();
// Lets go of the storages of the work that is done.
void end_finished_side_work();

// For a forked child, which has no such streams.
void forget_side_work();

}  // namespace unimem
