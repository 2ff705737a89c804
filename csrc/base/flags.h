// The process-wide switches. Python validates them.
#pragma once

#include <c10/core/DeviceType.h>

#include <atomic>

namespace unimem {

enum class Transfer { Cow, Share, Copy };
enum class Random { Engine, Cpu };
enum class Placement { Auto, Host };
enum class PagePolicy { HugeFirst, NormalOnly, HugeOnly, Huge1GOnly };

namespace flags {

inline std::atomic<Transfer> transfer{Transfer::Cow};
inline std::atomic<PagePolicy> pages{PagePolicy::HugeFirst};
inline std::atomic<Random> random{Random::Engine};
inline std::atomic<Placement> placement{Placement::Auto};
inline std::atomic<bool> strict_devices{false};
inline std::atomic<bool> native_moves{false};
// Under redirect(), the kind of GPU that the program takes the device for.
inline std::atomic<c10::DeviceType> stands_for{c10::kPrivateUse1};
inline std::atomic<bool> in_use{false};  // The program has used the device.

inline void note_use() {
  if (!in_use.load(std::memory_order_relaxed)) in_use = true;
}

}  // namespace flags
}  // namespace unimem
