// The two kinds of engine that the simulated GPU cannot be, on the CPU's kernels. It runs them
// late, on a worker thread, and reaches the pool's bytes through a second mapping. Linux only.
#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <sys/mman.h>
#include <unistd.h>

#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <thread>

#include "engines/engine.h"

namespace {

using torch::jit::Stack;
using unimem::ByteRange;

enum class Kind {
  Buffers,   // As Metal: handles with offsets, results that the host can see, no float64.
  Refusing,  // Maps nothing.
};

struct Twin {
  ByteRange range;
  int file;
};
std::mutex twins_mutex;
auto& twins = *new std::map<void*, Twin>();

// A forked child must not write its parent's pool.
void unshare_in_child() {
  for (const auto& [second, twin] : twins) {
    mmap(const_cast<char*>(twin.range.begin), twin.range.size(), PROT_READ | PROT_WRITE,
         MAP_PRIVATE | MAP_FIXED, twin.file, 0);
  }
}

class TwinMapper final : public unimem::Mapper {
 public:
  explicit TwinMapper(Kind kind) : kind_(kind) {}

  Rules rules() const override {
    return {.granule = 4096, .overlap = Overlap::Allowed, .handles_are_addresses = false};
  }

  // Private memory cannot be mapped twice, so a segment is moved into a file first. Others' memory
  // cannot be moved, and keeps its address.
  std::optional<Region> map(ByteRange range) override {
    if (kind_ == Kind::Refusing) return std::nullopt;
    void* first = const_cast<char*>(range.begin);
    const size_t size = range.size();
    const bool segment =
        reinterpret_cast<uintptr_t>(first) % (64 << 10) == 0 && size % (2 << 20) == 0;
    if (!segment) return Region{first, true};
    const int file = memfd_create("twin", MFD_CLOEXEC);
    TORCH_CHECK(ftruncate(file, size) == 0);
    void* second = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    std::memcpy(second, first, size);
    mmap(first, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0);
    const std::lock_guard lock(twins_mutex);
    twins[second] = {range, file};
    return Region{second, true};
  }

  void unmap(ByteRange range, void* second) override {
    const std::lock_guard lock(twins_mutex);
    if (const auto twin = twins.extract(second)) {
      munmap(second, range.size());
      close(twin.mapped().file);
    }
  }

 private:
  const Kind kind_;
};

// A GPU checks shapes and sizes outputs at once, and computes later. Trying the op on zeros stands
// in for the first half, for ops whose errors and shapes do not depend on values. Returns the
// tensor that the op will write, or none if it cannot run late.
at::Tensor late_result(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                       const Stack& stack) {
  const c10::FunctionSchema& schema = op.schema();
  const std::set<std::string> others = {"aten::copy_", "aten::fill_", "aten::zero_", "aten::mm",
                                        "aten::addmm", "aten::sum",   "aten::mean"};
  if (!op.hasTag(at::Tag::pointwise) && !others.contains(schema.name())) return {};
  if (schema.returns().size() != 1 || schema.returns()[0].type() != c10::TensorType::get())
    return {};
  Stack trial = stack;
  std::map<const void*, c10::Storage> zeros;
  for (c10::IValue& value : trial) {
    if (!value.isTensor() || !value.toTensor().defined()) continue;
    const at::Tensor real = value.toTensor();
    if (real.unsafeGetTensorImpl()->is_wrapped_number()) continue;
    if (!real.is_floating_point() && schema.name() != "aten::copy_") return {};
    c10::Storage& storage = zeros[real.storage().unsafeGetStorageImpl()];
    if (!storage) {
      storage = {
          {}, real.storage().sym_nbytes(), c10::GetDefaultCPUAllocator(), /*resizable=*/true};
      if (storage.nbytes() > 0) std::memset(storage.mutable_data(), 0, storage.nbytes());
    }
    value = at::Tensor(real.unsafeGetTensorImpl()->shallow_copy_and_detach(0, true));
    value.toTensor().unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  }
  const Stack tried = trial;
  op.redispatchBoxed(keys, &trial);
  for (size_t i = 0; i < stack.size(); ++i) {
    if (!stack[i].isTensor() || !stack[i].toTensor().defined()) continue;
    const at::Tensor &before = stack[i].toTensor(), &after = tried[i].toTensor();
    if (before.sizes() != after.sizes() || before.strides() != after.strides()) return {};
  }
  for (size_t i = 0; i < stack.size(); ++i) {
    if (schema.arguments()[i].alias_info()) return stack[i].toTensor();
  }
  return trial[0].toTensor();
}

// The same elements, without a hold on their bytes.
at::Tensor bare(const at::Tensor& tensor) {
  at::Tensor alias(tensor.unsafeGetTensorImpl()->shallow_copy_and_detach(0, true));
  const c10::Storage& bytes = tensor.storage();
  alias.unsafeGetTensorImpl()->set_storage_keep_dtype(
      {{}, bytes.nbytes(), {const_cast<void*>(bytes.data()), c10::kCPU}});
  return alias;
}

// As torch's MPS allocator, it takes freed buffers for a cache until it is told to drop that.
class CachingAllocator final : public c10::DeviceAllocator {
 public:
  c10::DataPtr allocate(size_t nbytes) override {
    return c10::GetDefaultCPUAllocator()->allocate(nbytes);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
  bool initialized() override { return true; }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex) override {}

  void emptyCache(c10::MempoolId_t) override { reserved_ = in_use(); }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex) override {
    c10::CachingDeviceAllocator::DeviceStats stats;
    stats.allocated_bytes[0].current = in_use();
    stats.reserved_bytes[0].current = reserved_;
    return stats;
  }

  void note_result(const c10::Storage& result) {
    const std::lock_guard lock(mutex_);
    results_.emplace_back(result.getWeakStorageImpl(), result.nbytes());
    in_use();
  }

 private:
  size_t in_use() {
    const std::lock_guard lock(mutex_);
    std::erase_if(results_, [](const auto& result) { return result.first.expired(); });
    size_t nbytes = 0;
    for (const auto& result : results_) nbytes += result.second;
    return reserved_ = std::max(reserved_.load(), nbytes), nbytes;
  }

  std::recursive_mutex mutex_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, size_t>> results_;
  std::atomic<size_t> reserved_{0};
};

class LateEngine final : public unimem::Engine {
 public:
  LateEngine(Kind kind, bool unified) : kind_(kind), unified_(unified), mapper_(kind) {
    std::thread([this] { work(); }).detach();
  }

  c10::Device device() const override { return c10::kCPU; }
  unimem::EngineFacts facts() const override {
    const char* version = getenv("LATE_ENGINE_DRIVER");
    const char* working_set = getenv("LATE_ENGINE_WORKING_SET");
    return {unified_, unified_, kind_ != Kind::Refusing, version ? version : "1",
            working_set ? std::stoul(working_set) : 0};
  }
  unimem::Mapper& mapper() override { return mapper_; }
  c10::Allocator* allocator() const override { return &allocator_; }
  bool keeps_results() const override { return kind_ == Kind::Buffers; }
  bool hides_errors() const override { return kind_ == Kind::Buffers; }
  bool supports(c10::ScalarType dtype) const override {
    return kind_ != Kind::Buffers || dtype != at::kDouble;
  }
  void* host_address(const c10::Storage& storage) const override {
    if (kind_ != Kind::Buffers) return nullptr;
    const std::lock_guard lock(mutex_);
    buffers_.push_back(storage);
    allocator_.note_result(storage);
    return const_cast<void*>(storage.data());
  }

  void launch(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) override {
    const auto is_named_by = [&](const char* variable) {
      return getenv(variable) && op.schema().name() == getenv(variable);
    };
    if (is_named_by("LATE_ENGINE_LOSES")) return stack->resize(1);
    if (is_named_by("LATE_ENGINE_LOSES_OFFSETS")) {  // As MPS kernels did before torch 2.16.
      at::Tensor& last = stack->back().toTensor();
      if (last.storage_offset() != 0) last = at::empty_like(last);
    }
    if (is_named_by("LATE_ENGINE_CRASHES")) fputs("the driver's last words\n", stderr), abort();
    TORCH_CHECK_NOT_IMPLEMENTED(!is_named_by("LATE_ENGINE_LACKS"), "no kernel image");
    const auto fail_later = c10::make_scope_exit([&, fails = is_named_by("LATE_ENGINE_FAILS")] {
      if (fails) failed_ = true;
    });
    const at::Tensor result = late_result(op, keys, *stack);
    if (!result.defined()) {
      synchronize();
      return op.redispatchBoxed(keys, stack);
    }
    keys = keys.remove(c10::DispatchKey::PythonDispatcher);  // Its state is this thread's.
    Job job{op, keys, c10::impl::tls_local_dispatch_key_set().excluded_, {}, {}, {}};
    job.stack = std::exchange(*stack, {result});
    if (!op.schema().is_mutable()) job.result = bare(result), job.bytes = result.storage();
    for (c10::IValue& value : job.stack) {
      if (!value.isTensor() || !value.toTensor().defined()) continue;
      const at::Tensor operand = value.toTensor();
      if (operand.storage().data_ptr().get_context()) continue;  // It is no loan, but the engine's.
      value = bare(operand);
    }
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(job));
    changed_.notify_all();
  }

  // Compiled code calls the CPU's kernels itself, and at once.
  void on_its_stream(c10::function_ref<void()> call) override { synchronize(), call(); }

  void synchronize() override {
    std::vector<Job> done;  // Dropped here, after the lock: on the worker it could need the GIL.
    std::vector<c10::Storage> buffers;
    std::unique_lock lock(mutex_);
    ++waiting_;
    changed_.notify_all();
    changed_.wait(lock, [&] { return jobs_.empty(); });
    --waiting_;
    done.swap(done_);
    buffers.swap(buffers_);
    std::copy_if(buffers.begin(), buffers.end(), std::back_inserter(buffers_),
                 [](const c10::Storage& buffer) { return buffer.use_count() > 1; });
    // An MPS stream forgets a kernel's error as it throws it.
    if (failed_.exchange(false)) throw c10::AcceleratorError({}, 1, "index out of range");
  }

  bool idle() override {
    const std::lock_guard lock(mutex_);
    return jobs_.empty();
  }

 private:
  struct Job {
    c10::OperatorHandle op;
    c10::DispatchKeySet keys;
    c10::DispatchKeySet excluded;
    Stack stack;
    at::Tensor result;  // For an op that writes no operand.
    c10::Storage bytes;
  };

  // Nothing runs until somebody waits, so a missing wait shows every time.
  [[noreturn]] void work() {
    const c10::AutoGradMode no_grad(false);
    for (std::unique_lock lock(mutex_);;) {
      changed_.wait(lock, [&] { return waiting_ > 0 && !jobs_.empty(); });
      Job& job = jobs_.front();
      lock.unlock();
      at::init_num_threads();
      const c10::InferenceMode any_tensor;  // A kernel may write inference tensors and others.
      const c10::impl::ExcludeDispatchKeyGuard as_launched(job.excluded);
      Stack stack = job.stack;
      job.op.redispatchBoxed(job.keys, &stack);
      if (job.result.defined()) job.result.copy_(stack[0].toTensor());
      stack.clear();
      lock.lock();
      done_.push_back(std::move(job));
      jobs_.pop_front();
      changed_.notify_all();
    }
  }

  const Kind kind_;
  const bool unified_;
  TwinMapper mapper_;
  mutable CachingAllocator allocator_;
  mutable std::mutex mutex_;
  mutable std::vector<c10::Storage> buffers_;  // Metal keeps its own until their kernels are done.
  std::condition_variable changed_;
  std::deque<Job> jobs_;
  std::vector<Job> done_;
  int waiting_ = 0;
  std::atomic<bool> failed_{false};
};

}  // namespace

// pybind11 knows the type from the extension, which takes any Engine.
extern "C" PyObject* late_engine_open(Kind kind, bool unified) {
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, unshare_in_child);
  unimem::Engine* engine = new LateEngine(kind, unified);
  return pybind11::cast(engine, pybind11::return_value_policy::reference).release().ptr();
}
