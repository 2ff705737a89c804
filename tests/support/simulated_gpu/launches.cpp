#include "launches.h"

#include <cxxabi.h>

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "graphs.h"
#include "machine.h"
#include "status.h"

namespace simulated {

struct Kernel {
  std::atomic<int64_t> launches{0};
  std::atomic<bool> is_loaded{false};
};

namespace {

// Libraries register their kernels before this one's globals are made.
struct Names {
  std::mutex mutex;
  std::unordered_map<const void*, const char*> of_stubs;
  std::map<std::string, Kernel> kernels;
};
Names& names() {
  static auto& only = *new Names();
  return only;
}

Kernel& kernel_of(const void* stub) {
  std::unique_lock lock(names().mutex);
  const char* mangled = names().of_stubs.at(stub);
  lock.unlock();
  const std::unique_ptr<char, void (*)(void*)> plain(
      abi::__cxa_demangle(mangled, nullptr, nullptr, nullptr), &std::free);
  return kernel_named(plain ? plain.get() : mangled);
}

// Demangling is too slow for each launch.
Kernel& known_kernel_of(const void* stub) {
  thread_local std::unordered_map<const void*, Kernel*> known;
  Kernel*& kernel = known[stub];
  return *(kernel ? kernel : kernel = &kernel_of(stub));
}

// So that tests can use tiny GPUs, the driver's needs shrink below 12 GiB.
bool take_for_the_driver(size_t size) {
  constexpr double kFullSize = size_t{12} << 30;
  return take_memory(size * std::min(1.0, total_memory() / kFullSize));
}

std::atomic<unsigned> devices_with_kernels{0};  // A bit for each.
thread_local std::function<Job()> stand_in_of_this_thread;
thread_local std::vector<cudaStream_t> configured_streams;

void issue(Stream stream, Kernel& kernel, Job job) {
  count(kKernels), ++kernel.launches;
  submit(stream, std::move(job), /*is_kernel=*/true);
}

}  // namespace

Kernel& kernel_named(const std::string& name) {
  const std::lock_guard lock(names().mutex);
  return names().kernels[name];
}

int launch(Stream stream, Kernel& kernel, Job job) {
  if (!kernel.is_loaded && !(kernel.is_loaded = take_for_the_driver(512 << 10)))
    return kOutOfMemory;
  devices_with_kernels |= 1 << current_device;
  if (is_capturing(stream))
    return add_node(stream, [&kernel, job](Stream replaying) { issue(replaying, kernel, job); });
  return issue(stream, kernel, std::move(job)), sticky_error();
}

int launch_binary(Stream stream, Kernel& kernel) {
  if (!computes()) return launch(stream, kernel, {});
  if (!stand_in_of_this_thread) return cudaErrorNoKernelImageForDevice;
  return launch(stream, kernel, stand_in_of_this_thread());
}

std::function<Job()> exchange_stand_in(std::function<Job()> stand_in) {
  return std::exchange(stand_in_of_this_thread, std::move(stand_in));
}

int make_handle() {
  if (const int error = allow_unsafe_call()) return error;
  return take_for_the_driver(24 << 20) ? 0 : kOutOfMemory;
}

}  // namespace simulated

using namespace simulated;

extern "C" {

unsigned simulated_gpu_devices_with_kernels() {
  return devices_with_kernels;
}
// A line for each kernel: its launches so far, and its name.
const char* simulated_gpu_kernels() {
  thread_local std::string lines;
  lines.clear();
  for (const std::lock_guard lock(names().mutex); const auto& [name, kernel] : names().kernels)
    lines += std::to_string(kernel.launches) + " " + name + "\n";
  return lines.c_str();
}

// ---- The runtime
void** __cudaRegisterFatBinary(void*) {
  return reinterpret_cast<void**>(&names());
}
void __cudaRegisterFunction(void**, const void* stub, char*, const char* name) {
  const std::lock_guard lock(names().mutex);
  names().of_stubs[stub] = name;
}
int __cudaPushCallConfiguration(dim3, dim3, size_t, cudaStream_t stream) {
  return configured_streams.push_back(stream), 0;
}
int __cudaPopCallConfiguration(dim3*, dim3*, size_t*, cudaStream_t* stream) {
  *stream = configured_streams.back();
  return configured_streams.pop_back(), 0;
}
cudaError_t __cudaGetKernel(Kernel** kernel, const void* stub) {
  return answer(kernel, &kernel_of(stub));
}
cudaError_t __cudaLaunchKernel(Kernel* kernel, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return status(launch_binary(stream, *kernel));
}
cudaError_t cudaLaunchKernel(const void* stub, dim3, dim3, void**, size_t, cudaStream_t stream) {
  return status(launch_binary(stream, known_kernel_of(stub)));
}
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* stub, void**) {
  return status(launch_binary(how->stream, known_kernel_of(stub)));
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* kernel, const void*) {
  *kernel = {};
  kernel->numRegs = 40;
  kernel->binaryVersion = kernel->ptxVersion = is_hopper() ? 90 : 80;
  return answer(&kernel->maxThreadsPerBlock, 1024);
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int,
                                                                   size_t, unsigned) {
  return answer(blocks, 4);
}

// ---- The driver
CUresult cuModuleLoad(CUmodule* module, const char*) {
  return cuModuleLoadData(module, nullptr);
}
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  return driver_answer(module, static_cast<void*>(&names()));
}
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule, const char* name) {
  return driver_answer(kernel, static_cast<void*>(&kernel_named(name)));
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return driver_answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS                ? 40
                              : which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024
                                                                                 : 0);
}
CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  return static_cast<CUresult>(launch_binary(stream, *reinterpret_cast<Kernel*>(kernel)));
}
CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction kernel, void**, void**) {
  return static_cast<CUresult>(launch_binary(how->hStream, *reinterpret_cast<Kernel*>(kernel)));
}

}  // extern "C"
