// When some bytes were last used on a GPU with memory of its own, and so when they will be next.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <utility>

namespace unimem {

// Times are counted in ops.
class UseTimes {
 public:
  static inline uint64_t clock = 0;  // Guarded by Lock::Ownership.

  // The time from then to the next use is no turn of a loop, so it counts only until there is one.
  static UseTimes of_a_birth() {
    UseTimes born;
    return born.latest_ = clock, born.has_gap_from_birth_ = true, born;
  }

  // Uses in quick succession count as one.
  void add_now() {
    const auto gap = static_cast<uint32_t>(std::min<uint64_t>(clock - latest_, 1u << 30));
    if (latest_ != 0 && gap > kBurst) {
      if (gaps_[0] && std::exchange(has_gap_from_birth_, false)) gaps_[0] = 0;
      std::shift_right(gaps_.begin(), gaps_.end(), 1);
      gaps_[0] = gap;
      last_burst_ = std::exchange(burst_, 0);
    } else if (latest_ != 0) {
      burst_ += gap;
    }
    latest_ = clock;
  }

  unsigned uploads = 0;

  uint64_t latest() const { return latest_; }

  // A result that is saved for backward has fewer uses.
  bool has_looped() const { return gaps_[3] != 0; }

  struct Forecast {
    uint64_t time, deadline;  // After the second, the use is overdue.
  };
  Forecast next_use() const {
    const uint64_t end_of_burst = latest_ + std::min(last_burst_ - burst_, kBurst);
    if (burst_ < last_burst_ && clock <= end_of_burst) return {end_of_burst, end_of_burst + 1};
    const uint64_t gap = next_gap();
    return {latest_ + gap, latest_ + gap + gap / 4};
  }

 private:
  static constexpr uint32_t kBurst = 16;

  // The gap that followed the earlier ones which were most like the last two. After one without a
  // like, the loop goes on as before it. Zero if there is none.
  uint32_t next_gap() const {
    const auto ratio = [&](size_t a, size_t b) {
      return 1.f * std::max(gaps_[a], gaps_[b]) / std::min(gaps_[a], gaps_[b]);
    };
    size_t best = gaps_[1] ? 1 : 0;
    float least = 4;
    for (size_t i = 1; i + 1 < gaps_.size() && gaps_[i]; ++i) {
      const float before = gaps_[i + 1] ? std::min(ratio(1, i + 1), 2.5f) : 3.f;
      // In doubt it is the shorter, since a block that stays in vain costs less.
      const float unlike =
          ratio(0, i) * ratio(0, i) * before * (1 + std::bit_width(gaps_[i - 1]) / 256.f);
      if (unlike < least) best = i - 1, least = unlike;
    }
    return gaps_[best];
  }

  uint64_t latest_ = 0;
  bool has_gap_from_birth_ = false;
  uint32_t burst_ = 0, last_burst_ = 0;  // From the first of such uses to the last.
  std::array<uint32_t, 10> gaps_ = {};   // The latest first.
};

}  // namespace unimem
