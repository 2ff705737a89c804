// What the driver doubles have in common: settings that a test makes, and a log of broken rules.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <map>
#include <string>

inline std::map<std::string, int64_t> settings;
inline std::string broken_rules;

struct Range {
  size_t size;
  uintptr_t handle;
};
inline std::map<uintptr_t, Range> mapped;  // By the host's address.

inline bool require(bool holds, const char* rule) {
  if (!holds) broken_rules += std::string(rule) + "\n";
  return holds;
}

inline auto first_overlap(const void* base, size_t size) {
  const auto begin = reinterpret_cast<uintptr_t>(base);
  auto found = mapped.begin();
  while (found != mapped.end() &&
         !(found->first < begin + size && begin < found->first + found->second.size)) {
    ++found;
  }
  return found;
}

inline bool is_whole_pages(const void* base, size_t size) {
  return (reinterpret_cast<uintptr_t>(base) | size) % getpagesize() == 0;
}

inline bool forget(const void* base) {
  return require(mapped.erase(reinterpret_cast<uintptr_t>(base)), "an unmapping names a base");
}

extern "C" {
void double_set(const char* name, int64_t value) {
  settings[name] = value;
}
int64_t double_get(const char* name) {
  return name == std::string("mapped") ? mapped.size() : settings[name];
}
// A kernel or a copy may not see past the end of the region that its operand starts in.
bool double_is_one_region(const char* base, size_t size) {
  const auto found = first_overlap(base, 1);
  return found != mapped.end() && found == first_overlap(base + size - 1, 1);
}

const char* double_broken_rules() {
  return broken_rules.c_str();
}
}
