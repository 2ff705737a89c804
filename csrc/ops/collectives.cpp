// torch.distributed's ops, run on aliases by the group's backend for the engine's GPU or the CPU.
//
// Note [Gloo's threads hold no Python object]
// A gloo thread drops its operands when it is done. Dropping a tensor that Python has seen takes
// the GIL, which the main thread may hold while it joins that thread. So gloo gets aliases, which
// own the bytes, and nothing that its threads can reach holds the caller's tensors.
#include "ops/register.h"

#ifdef USE_DISTRIBUTED
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "base/audit.h"
#include "bridge/arguments.h"
#include "bridge/plan.h"
#include "engines/engine.h"
#include "engines/native_results.h"
#include "engines/queue.h"
#include "engines/side_work.h"
#include "pool/allocators.h"
#include "tensor/alias.h"
#include "tensor/loan.h"

namespace unimem {
namespace {

c10::IValue on_device(c10::IValue value, c10::Device device) {
  change_tensors(value, [&](const at::Tensor& tensor) { return shared_alias(tensor, device); });
  return value;
}

struct SparseOperand {
  at::Tensor owner, alias;
};

class WrappedWork : public c10d::Work {
 public:
  explicit WrappedWork(c10::intrusive_ptr<c10d::Work> work)
      : c10d::Work(/*rank=*/-1, work->retrieveOpType()), work_(std::move(work)) {}

  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  void abort() override { work_->abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return work_->getFutureResult();
  }
  float getDuration() const override { return work_->getDuration(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }

 protected:
  const c10::intrusive_ptr<c10d::Work> work_;
};

// The backend's work, with its results on the device.
class LentWork final : public WrappedWork {
 public:
  LentWork(c10::intrusive_ptr<c10d::Work> work, c10::Device device,
           std::vector<SparseOperand> sparse)
      : WrappedWork(std::move(work)), device_(device), sparse_(std::move(sparse)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    const bool done = work_->wait(timeout);
    if (done) bring_back();
    c10d::Work::synchronize();  // Takes this work out of torch's registry.
    return done;
  }
  bool isCompleted() override {
    const bool done = work_->isCompleted();
    if (done) bring_back();
    return done;
  }
  std::vector<at::Tensor> result() override {
    return on_device(work_->result(), device_).toTensorVector();
  }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const auto future = work_->getFuture();
    const auto retag = [device = device_](c10::ivalue::Future& done) {
      return on_device(done.value(), device);
    };
    return future->then(retag, future->elementType());
  }

  int sourceRank() const override { return work_->sourceRank(); }
  void synchronize() override { work_->synchronize(); }

 private:
  // A sparse result has new indices and values, which only the alias has been given.
  void bring_back() {
    std::unique_lock lock(mutex_);
    const std::vector<SparseOperand> sparse = std::exchange(sparse_, {});
    lock.unlock();
    for (const SparseOperand& lent : sparse)
      become(lent.owner, shared_alias(lent.alias, lent.owner.device()));
  }

  const c10::Device device_;
  std::vector<SparseOperand> sparse_;
};

// Its results may be used at once, since a kernel on them waits. See engines/side_work.h.
class WorkOnGpu final : public WrappedWork {
 public:
  WorkOnGpu(c10::intrusive_ptr<c10d::Work> work, const std::shared_ptr<SideWork>& side,
            std::vector<at::Tensor> results)
      : WrappedWork(std::move(work)), side_(side), results_(std::move(results)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    if (timeout != kNoTimeout) work_->wait(timeout);
    return true;
  }
  void synchronize() override {
    if (const auto side = side_.lock()) join_side_work(side.get());
    c10d::Work::synchronize();
  }
  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

  bool isCompleted() override { return work_->isCompleted(); }

 private:
  const std::weak_ptr<SideWork> side_;
  const std::vector<at::Tensor> results_;
};

// The engine, if the group has NCCL or its like for that GPU.
Engine* engine_for(Arguments arguments) {
  Engine* engine = queue::active_engine();
  c10::intrusive_ptr<c10d::ProcessGroup> group;
  bool are_dense = true;
  for (const c10::IValue& argument : arguments) {
    if (argument.isCustomClass() &&
        argument.type() == c10::getCustomClassType<c10::intrusive_ptr<c10d::ProcessGroup>>())
      group = argument.toCustomClass<c10d::ProcessGroup>();
    visit_tensors(argument, [&](const at::Tensor& operand) { are_dense &= is_dense(operand); });
  }
  if (!group) return nullptr;
  bool serves_the_cpu = false;
  for (const c10::Device& served : group->getDeviceTypes()) {
    serves_the_cpu |= served.is_cpu();
    if (engine && are_dense && served.type() == engine->device().type() &&
        group->getBackend(served.type())->getBackendName().ends_with("ccl")) {
      return engine;
    }
  }
  TORCH_CHECK(
      serves_the_cpu, "This group's backend, ", group->getBackendName(),
      ", needs dense tensors and its GPU's engine, which `torch-unimem info` explains. Make "
      "the group with \"gloo\".");
  return nullptr;
}

void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  const size_t base = stack->size() - op.schema().arguments().size();
  Engine* engine = engine_for(torch::jit::last(*stack, stack->size() - base));
  Loan loan(engine, engine ? Loan::Term::Queued : Loan::Term::Open);
  const auto side = engine ? std::make_shared<SideWork>(SideWork{*engine, {}, {}}) : nullptr;
  std::optional<c10::Device> first;
  std::vector<SparseOperand> sparse;
  std::vector<at::Tensor> written;
  // These schemas mark no writes, and the work outlasts the call, so every alias shares its bytes.
  for (size_t i = base; i < stack->size(); ++i) {
    visit_tensors((*stack)[i], [&](const at::Tensor& operand) {
      if (!on_unimem(operand)) return;
      if (!first) first = operand.device();
      loan.declare(operand, Loan::Role::Writes);
      if (engine && i == base) written.push_back(operand);
    });
  }
  loan.open();
  for (size_t i = base; i < stack->size(); ++i) {
    change_tensors((*stack)[i], [&](const at::Tensor& operand) {
      if (!on_unimem(operand)) return operand;
      if (!is_dense(operand)) sparse.push_back({operand, loan.alias_of(operand)});
      if (side)
        side->storages.insert(side->storages.end(),
                              {operand.storage(), loan.alias_of(operand).storage()});
      return loan.alias_of(operand);
    });
  }
  const c10::Device device = *first;
  if (engine) {
    const queue::Launch queueing(*engine);
    // Its temporaries are used on its own stream, which only the GPU's allocator can be told of.
    const NativeResults captured(running_capture ? engine : nullptr, device);
    engine->launch(op, keys_on(keys, engine->device().type()), stack);
    audit::note_launch();
  } else {
    const ResultScope staging(device);
    op.redispatchBoxed(keys_on(keys, c10::kCPU), stack);
  }
  for (size_t i = base; i < stack->size(); ++i) {
    c10::IValue& value = (*stack)[i];
    if (value.isCustomClass()) {
      if (auto work = value.toCustomClass<c10d::Work>()) {
        if (side) {
          side->block_stream = [work] { work->wait(); };
          add_side_work(side);
          work = c10::make_intrusive<WorkOnGpu>(std::move(work), side, written);
        } else {
          work = c10::make_intrusive<LentWork>(std::move(work), device, sparse);
        }
        value = std::move(work);
      } else if (side &&
                 (op.schema().name() == "c10d::send" || op.schema().name() == "c10d::recv_")) {
        side->block_stream = [] {};  // It is part of a batch. See patches/distributed.py.
        add_side_work(side);
      }
    }
    change_tensors(value,
                   [&](const at::Tensor& result) { return loan.take_back(result, c10::kCPU); });
  }
  if (engine) loan.finish(Loan::Outcome::Returned);
}

}  // namespace

void register_collectives() {
  const ReplacingKernels replacing;  // torch's own would hand gloo a device that it refuses.
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findSchema(name);
    if (!op || name.getNamespace() != "c10d" || !op->hasKernelForDispatchKey(c10::DispatchKey::CPU))
      continue;
    for (auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::SparsePrivateUse1}) {
      kernels_for("c10d", key)
          .impl(c10::toString(name).c_str(),
                torch::CppFunction::makeFromBoxedFunction<&run_collective>());
    }
  }
}

}  // namespace unimem
#else
void unimem::register_collectives() {}
#endif
