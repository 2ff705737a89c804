// Kernels: their names, their loading at the first launch, and their counts.
#pragma once

#include <string>

#include "queues.h"

namespace simulated {

inline thread_local int current_device = 0;

struct Kernel;
Kernel& kernel_named(const std::string& name);

// Counts the kernel and queues its job, or captures both. It returns zero or CUDA's error.
int launch(Stream stream, Kernel& kernel, Job job);
// The same for compiled code, which cannot run here. Computing mode refuses it, so that it does not
// pass for done, unless there is a stand-in.
int launch_binary(Stream stream, Kernel& kernel);
// Sets what gives the job of this thread's compiled kernels, and returns the earlier one.
std::function<Job()> exchange_stand_in(std::function<Job()> stand_in);

// Takes the GPU memory of a library's handle. It returns zero or CUDA's error.
int make_handle();

}  // namespace simulated
