#include "runtime/slot.h"

#include <c10/core/DeviceType.h>

#include "base/flags.h"
#include "base/torch_internals.h"

namespace unimem::slot {
namespace {

bool rebound = false, has_rival = false;
thread_local std::optional<bool> view;

}  // namespace

void take(bool beside_a_gpu) {
  has_rival = beside_a_gpu;
  const auto answer = +[] { return c10::is_privateuse1_backend_registered() && is_ours(); };
  rebound = internals::rebind_has_out_of_tree_device(answer);
}

bool is_ours() {
  return !rebound || view.value_or(flags::in_use || !has_rival);
}

bool is_rebound() {
  return rebound;
}

View::View(bool ours) : view_(view, ours) {}

}  // namespace unimem::slot
