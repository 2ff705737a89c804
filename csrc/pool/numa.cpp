#include "pool/numa.h"

#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <bitset>
#include <fstream>
#include <sstream>
#include <string>

#include "pool/pages.h"

namespace unimem {
namespace {

using NodeSet = std::bitset<kMostNodes>;

// From the kernel's list format, such as "0-1,3".
NodeSet parse_nodes(std::istream& text) {
  std::string list;
  text >> list;
  std::istringstream ranges(list);
  NodeSet nodes;
  for (size_t first = 0; ranges >> first; ranges.ignore()) {
    size_t last = first;
    if (ranges.peek() == '-') ranges.ignore() >> last;
    for (; first <= last && first < nodes.size(); ++first) nodes.set(first);
  }
  return nodes;
}

NodeSet nodes_that(const std::string& have) {
  std::ifstream file("/sys/devices/system/node/" + have);
  return parse_nodes(file);
}

NodeSet cpuset_nodes() {
  std::ifstream status("/proc/self/status");
  for (std::string word; status >> word;) {
    if (word == "Mems_allowed_list:") return parse_nodes(status);
  }
  return ~NodeSet();
}

struct ProcessPolicy {
  static constexpr int kDefault = 0, kBind = 2;
  int mode = kDefault;
  NodeSet nodes;
};

// Containers often forbid the call, and then no policy can have been set either.
ProcessPolicy process_policy() {
  ProcessPolicy policy;
#ifdef __linux__
  uint64_t words[kMostNodes / 64] = {};
  syscall(SYS_get_mempolicy, &policy.mode, words, kMostNodes, /*address=*/nullptr, /*flags=*/0);
  policy.mode &= 0xFF;  // The higher bits are flags.
  for (size_t node = 0; node < kMostNodes; ++node) {
    policy.nodes[node] = words[node / 64] >> node % 64 & 1;
  }
#endif
  return policy;
}

std::vector<int> numbers_in(const NodeSet& nodes) {
  std::vector<int> numbers;
  for (size_t node = 0; node < nodes.size(); ++node) {
    if (nodes[node]) numbers.push_back(static_cast<int>(node));
  }
  return numbers;
}

}  // namespace

std::vector<int> device_nodes() {
  return numbers_in(nodes_that("has_cpu") & nodes_that("has_memory") & cpuset_nodes());
}

std::vector<int> confining_nodes() {
  const NodeSet all = nodes_that("has_memory");
  if (all.count() < 2) return {};
  const ProcessPolicy policy = process_policy();
  NodeSet allowed = all & cpuset_nodes();
  if (policy.mode == ProcessPolicy::kBind) allowed &= policy.nodes;
  return allowed == all ? std::vector<int>() : numbers_in(allowed);
}

int preferred_node(int device_index) {
  const std::vector<int> nodes = device_nodes();
  const bool has_gpu_memory = (nodes_that("has_memory") & ~nodes_that("has_cpu")).any();
  if (device_index == 0 || nodes.size() < 2 || has_gpu_memory ||
      process_policy().mode != ProcessPolicy::kDefault) {
    return kAnyNode;
  }
  return nodes[device_index % nodes.size()];
}

}  // namespace unimem
