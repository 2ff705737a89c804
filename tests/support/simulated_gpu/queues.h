// The simulated GPU's work, of which each stream has a queue.
//
// No job runs until the host waits for it or asks after it. Two jobs that touch the same bytes, and
// that no event orders, then run in the reverse of the order in which they were submitted. So a
// missing wait gives a wrong value, whichever of the two is the writer.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <vector>

namespace simulated {

using Stream = const void*;  // CUDA's handle. Null is the default stream.
// A point in the GPU's work: how far each stream has got.
using Clock = std::map<Stream, uint64_t>;
void advance(Clock& clock, const Clock& to);

// What a job returns while it waits for another process. It is run again later.
constexpr int kNotYet = -1;

struct Job {
  struct Touch {
    const void* address;
    size_t size;
    bool writes;
  };
  // Returns zero or an error, after which every call fails, as on CUDA. It may be empty.
  std::function<int()> run = {};
  std::vector<Touch> touches = {};
};

void submit(Stream stream, Job job, bool is_kernel = false);
// Whether a job that is submitted now may run beside the latest kernel.
bool is_beside_a_kernel(Stream stream);

// The end of a stream's work, with all that the stream has waited for.
Clock end_of(Stream stream);
Clock end_of_all();
void make_wait(Stream stream, const Clock& point);

// Returns sticky_error(). The caller counts the wait.
int run_until(const Clock& point);
// A GPU that is polled gets on by one job.
bool poll(const Clock& point);
int sticky_error();

}  // namespace simulated
