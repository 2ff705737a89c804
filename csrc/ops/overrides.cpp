#include "ops/overrides.h"

#include "base/imports.h"
#include "base/library.h"
#include "base/torch_internals.h"

namespace unimem {
namespace {

std::atomic<uint64_t> registrations{0};

bool has_users_kernel(const c10::OperatorName& name) {
  const auto op = c10::Dispatcher::singleton().findSchema(name);
  return op && internals::has_kernel_from_elsewhere(*op, kLibraryFile);
}

// Some may have been removed since: looking at every op takes milliseconds.
const std::vector<c10::OperatorName>& once_overridden() {
  thread_local std::vector<c10::OperatorName> found;
  thread_local uint64_t looked_at = 0;
  if (const uint64_t now = registrations + libraries_loaded(); now != looked_at) {
    looked_at = now;
    found = c10::Dispatcher::singleton().getAllOpNames();
    std::erase_if(found, std::not_fn(has_users_kernel));
  }
  return found;
}

}  // namespace

void note_registration() {
  ++registrations;
}

std::set<std::string> overridden_ops() {
  std::set<std::string> names;
  for (const c10::OperatorName& name : once_overridden()) {
    if (has_users_kernel(name)) names.insert(c10::toString(name));
  }
  return names;
}

bool is_overridden(const c10::OperatorHandle& op) {
  const auto& all = once_overridden();
  return std::count(all.begin(), all.end(), op.operator_name()) > 0 &&
         has_users_kernel(op.operator_name());
}

bool is_any_overridden(c10::ArrayRef<std::string_view> names) {
  const auto& all = once_overridden();
  return std::any_of(all.begin(), all.end(), [&](const c10::OperatorName& name) {
    return std::count(names.begin(), names.end(), name.name) > 0 && has_users_kernel(name);
  });
}

bool try_override(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  if (!is_overridden(op)) return false;
  op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse1, *stack);
  return true;
}

}  // namespace unimem
