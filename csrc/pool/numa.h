// Which NUMA nodes this process may use, and where a device's pages should lie.
//
// Note [Pages are never bound]
// A mapping's policy outranks the process's, so it would override numactl. A binding ends in an
// out-of-memory error while other nodes are free. And any policy that names only CPU nodes keeps
// NVIDIA's driver from placing pages in a GH200's HBM, which is a node without CPUs. So the first
// device has no policy, and the others only prefer their node, where that harms neither.
#pragma once

#include <vector>

namespace unimem {

// The nodes that have CPUs and memory, and that the process's cpuset allows. A device each.
std::vector<int> device_nodes();

// The nodes that a cpuset or numactl confines the process's memory to. Empty if it is not confined.
std::vector<int> confining_nodes();

// The node that a device's pages should lie on if there is room, or kAnyNode.
int preferred_node(int device_index);

}  // namespace unimem
