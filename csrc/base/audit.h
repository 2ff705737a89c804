// Tells a listener about every retag, copy and fallback, while an audit is open.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace unimem::audit {

constexpr std::string_view kCopyOnWrite = "first write to copy-on-write bytes";

struct Listener {
  // Called before the copy. If `stoppable`, it may throw to forbid it.
  void (*on_copy)(std::string_view reason, size_t nbytes, bool stoppable);
  void (*on_fallback)(std::string_view op, std::string_view reason);
};

// Null ends the listening.
void set_listener(const Listener* listener);

// Of what happened while anyone was listening.
struct Counts {
  uint64_t retags, retagged_bytes, launches, waits, cpu_ops;
};
Counts counts();

void note_retag(c10::function_ref<size_t()> nbytes);
void note_cpu_op();
void note_launch();
void note_wait();

// Call these with no lock held: the listener takes the GIL.
void note_copy(std::string_view reason, size_t nbytes);
void note_unstoppable_copy(std::string_view reason, size_t nbytes);
// From Allocator::copy_data, where Python must not run, so the listener hears of it at the next
// flush(). See Note [Copy first, then let go].
void note_torchs_cow_copy(size_t nbytes);
void flush();
// An op runs on the cpu engine although another is active.
void note_fallback(std::string_view op, std::string_view reason);

// Says why this thread is about to copy, for code further down that knows only how much.
class CopyReason {
 public:
  explicit CopyReason(std::string_view reason);
  CopyReason(const CopyReason&) = delete;
  CopyReason& operator=(const CopyReason&) = delete;
  ~CopyReason();

  // Empty if none was given.
  static std::string_view current();

 private:
  std::string_view outer_;
};

}  // namespace unimem::audit
