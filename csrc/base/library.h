// Where kernels are registered. Registrations last until exit.
#pragma once

#include <torch/library.h>

#include <map>

namespace unimem {

// A library for kernels of one namespace under one key. "_" is for fallbacks.
inline torch::Library& kernels_for(const std::string& name_space, c10::DispatchKey key) {
  using Libraries = std::map<std::pair<std::string, c10::DispatchKey>, torch::Library>;
  static auto& libraries = *new Libraries();
  return libraries
      .try_emplace({name_space, key}, torch::Library::IMPL, name_space, key, __FILE__, __LINE__)
      .first->second;
}

// While one lives, torch's warnings on this thread are dropped.
class DroppingWarnings final : c10::WarningHandler {
  void process(const c10::Warning&) override {}
  const c10::WarningUtils::WarningHandlerGuard guard_{this};
};

// torch warns of each kernel that is replaced.
using ReplacingKernels = DroppingWarnings;

}  // namespace unimem
