// Which engine is active, and what it still has to finish.
//
// The cpu engine is the absence of another: it sees every byte where it is and is done when it
// returns, so it has nothing to map or to wait for.
#pragma once

#include <c10/core/Storage.h>

#include <vector>

namespace unimem {

class Engine;

namespace queue {

// Null for the cpu engine. The first call after choose_lazily() runs the chooser.
Engine* active_engine();
// Finishes the old engine's work first.
void set_active_engine(Engine* engine);
// Puts off the choice, which can be slow, until an op needs it. `chooser` sets the active engine.
void choose_lazily(void (*chooser)());

// Records launched work, and keeps the bytes that it uses until a fence has shown it done.
void note_launch(Engine& engine, std::vector<c10::Storage> operands);

// Returns when all recorded work is done. It costs two loads if there is none.
void fence();
bool idle();

// For the test that shows the fences to be needed: makes fence() return without waiting.
void set_fences_removed_unsafe(bool removed);

}  // namespace queue
}  // namespace unimem
