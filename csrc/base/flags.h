// The process-wide switches. Python validates them; C++ only reads.
#pragma once

#include <atomic>

namespace unimem {

enum class Transfer { Share, Cow, Copy };
enum class Random { Cpu, Engine };
enum class PagePolicy { HugeFirst, NormalOnly, HugeOnly, Huge1GOnly };

namespace flags {

inline std::atomic<Transfer> transfer{Transfer::Share};
inline std::atomic<PagePolicy> pages{PagePolicy::HugeFirst};
inline std::atomic<Random> random{Random::Cpu};
inline std::atomic<bool> strict_devices{false};

}  // namespace flags
}  // namespace unimem
