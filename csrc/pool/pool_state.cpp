#include "pool/pool_state.h"

#include "base/pending.h"
#include "pool/numa.h"

namespace unimem::pool {
namespace {

void before_fork() {
  State& state = state_unsafe();
  for (const Heap& heap : state.heaps) state.fork.before(heap);
}

void after_fork(bool in_child) {
  State& state = state_unsafe();
  state.fork.after(in_child);
  if (!in_child) return;
  for (Heap& heap : state.heaps) heap.retire_hugetlb_arenas();
}

}  // namespace

bool State::has_room(c10::DeviceIndex index, size_t nbytes) {
  size_t committed = 0;
  for (const Heap& any : heaps) committed += any.committed();
  return headroom(index).admits(nbytes, committed, [&] {
    size_t untouched = 0;
    for (const Heap& any : heaps) {
      any.for_each_segment([&](Segment& segment) { untouched += segment.untouched(); });
    }
    return untouched;
  });
}

State& state_unsafe() {
  static State* const state = [] {
    auto* fresh = new State();  // Leaked: tensors outlive static destructors.
    for (c10::DeviceIndex i = 0; i < device_count(); ++i) fresh->heap(i).node = preferred_node(i);
    while_forking(before_fork, after_fork);
    return fresh;
  }();
  return *state;
}

// Released segments die after the unlock. See Note [Mappings die before their bytes].
Locked::~Locked() {
  std::vector<std::unique_ptr<Segment>> dying;
  for (Heap& heap : (*this)->heaps) {
    std::move(heap.dying().begin(), heap.dying().end(), std::back_inserter(dying));
    heap.dying().clear();
  }
  mutex_for(Lock::Pool).unlock();
  for (std::unique_ptr<Segment>& segment : dying) {
    const size_t nbytes = segment->size;
    pending::keep(std::move(segment), nbytes);
  }
}

}  // namespace unimem::pool
