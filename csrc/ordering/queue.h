// Which engine is active, and what it still has to finish.
//
// The cpu engine is the absence of another: it sees every byte where it is and is done when it
// returns, so it has nothing to map or to wait for.
//
// Note [A lost engine]
// After some errors, such as a failed assertion in a CUDA kernel, a driver fails every later call.
// The bytes are the host's, though. So the first wait that meets such an error reports it, and
// from then on the cpu engine is active.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace unimem {

class Engine;

namespace queue {

// Null for the cpu engine. The first call after choose_lazily() runs the chooser, and tells it the
// `index` of the unimem device that is at work, if that is known.
Engine* active_engine(int index = -1);
// The same, but null if the choice is still to be made.
Engine* chosen_engine();
bool is_choice_pending();
// Finishes the old engine's work first.
void set_active_engine(Engine* engine);
// Puts off the choice, which can be slow, until an op needs it. `chooser` sets the active engine.
using Chooser = void (*)(int index);
void choose_lazily(Chooser chooser);
bool is_lost(const Engine& engine);
// Whether this is a child of a process that had used a GPU engine.
bool is_forked_from_gpu();

// Lives for as long as a thread may be queueing work on `engine`.
class Launch {
 public:
  explicit Launch(Engine& engine);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;
  ~Launch();
};

// Returns when all queued work is done. It costs three loads if there is none.
void synchronize();
// The same for the program's own streams too, where that ends no capture and no collective is on.
void synchronize_device();
bool idle();

// Grows whenever work is queued.
uint64_t position();
// For a launch that has itself waited for the queue, given the position() before it.
void note_drained(uint64_t position_before);
// `wait` returns when `engine` has done the work up to an earlier position().
void wait_until(Engine& engine, uint64_t position, c10::function_ref<void()> wait);
// The same for a `query`, which says whether it has.
bool has_reached(Engine& engine, uint64_t position, c10::function_ref<bool()> query);

}  // namespace queue
}  // namespace unimem
