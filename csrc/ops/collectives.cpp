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
#include "ordering/queue.h"
#include "ordering/side_work.h"
#include "pool/allocators.h"
#include "storage/addresses.h"
#include "tensor/alias.h"
#include "tensor/given_addresses.h"
#include "tensor/open_loan.h"

namespace unimem {
namespace {

c10::IValue on_device(c10::IValue value, c10::Device device) {
  change_tensors(value, [&](const at::Tensor& tensor) { return shared_alias(tensor, device); });
  return value;
}

struct SparseOperand {
  at::Tensor owner, alias;
};

// gloo would keep an operand on the host, which one whose address is given must not stay on. So it
// gets a clone. See Note [A given address lasts].
class Clones {
 public:
  at::Tensor in_place_of(const at::Tensor& operand) {
    if (!on_unimem(operand) || !is_dense(operand) || !is_on_gpu(operand.storage()) ||
        !has_given_address(operand.storage())) {
      return operand;
    }
    return pairs_.emplace_back(operand.tensor_data(), operand.tensor_data().clone()).second;
  }

  void copy_back() {
    const std::lock_guard lock(mutex_);
    const c10::InferenceMode whatever_the_operand;
    for (const auto& [operand, clone] : std::exchange(pairs_, {})) operand.copy_(clone);
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs_;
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
           std::vector<SparseOperand> sparse, std::vector<WeakStorage> exported,
           std::shared_ptr<Clones> clones)
      : WrappedWork(std::move(work)),
        device_(device),
        sparse_(std::move(sparse)),
        exported_(std::move(exported)),
        clones_(std::move(clones)) {}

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
    const auto retag = [device = device_, exported = exported_,
                        clones = clones_](c10::ivalue::Future& done) {
      std::ranges::for_each(exported, end_export);
      clones->copy_back();
      return on_device(done.value(), device);
    };
    return future->then(retag, future->elementType());
  }

  int sourceRank() const override { return work_->sourceRank(); }
  void synchronize() override { work_->synchronize(); }

 private:
  // A sparse result has new indices and values, which only the alias has been given.
  void bring_back() {
    std::ranges::for_each(exported_, end_export);
    clones_->copy_back();
    std::unique_lock lock(mutex_);
    const std::vector<SparseOperand> sparse = std::exchange(sparse_, {});
    lock.unlock();
    for (const SparseOperand& lent : sparse)
      become(lent.owner, shared_alias(lent.alias, lent.owner.device()));
  }

  const c10::Device device_;
  std::vector<SparseOperand> sparse_;
  const std::vector<WeakStorage> exported_;  // The aliases, which gloo's threads use until the end.
  const std::shared_ptr<Clones> clones_;
};

// Its results may be used at once, since a kernel on them waits. See ordering/side_work.h.
class WorkOnGpu final : public WrappedWork {
 public:
  WorkOnGpu(c10::intrusive_ptr<c10d::Work> work, const std::shared_ptr<SideWork>& side,
            std::vector<at::Tensor> results)
      : WrappedWork(std::move(work)), side_(side), results_(std::move(results)) {}

  bool wait(std::chrono::milliseconds timeout) override {
    synchronize();
    // Another join may have met its failure first, and has then left nothing to join.
    if (timeout != kNoTimeout || work_->exception()) work_->wait(timeout);
    return true;
  }
  void synchronize() override {
    if (const auto side = side_.lock()) side->join();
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

// `work` is null for a part of a batch, which starts at the batch's end. See
// patches/distributed.py.
std::shared_ptr<SideWork> as_side_work(const std::shared_ptr<OpenLoan>& loan,
                                       const c10::intrusive_ptr<c10d::Work>& work) {
  const auto side = std::make_shared<SideWork>(*loan->engine());
  side->finish = [loan] { loan->finish(); };
  side->has_started = work.defined();
  if (work) side->block_stream = [work] { work->wait(); };
  if (work) side->is_done = [work] { return work->isCompleted(); };
  side->add();
  if (!loan->hand_to(*side) && work) side->join();
  return side;
}

void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  const size_t base = stack->size() - op.schema().arguments().size();
  Engine* engine = engine_for(torch::jit::last(*stack, stack->size() - base));
  const auto loan = std::make_shared<OpenLoan>(engine, OpenLoan::Work::Queued);
  std::optional<c10::Device> first;
  std::vector<SparseOperand> sparse;
  std::vector<at::Tensor> written;
  std::vector<WeakStorage> exported;
  const auto clones = std::make_shared<Clones>();
  for (size_t i = base; !engine && i < stack->size(); ++i)
    change_tensors((*stack)[i],
                   [&](const at::Tensor& given) { return clones->in_place_of(given); });
  // These schemas mark no writes, and the work outlasts the call, so every alias shares its bytes.
  for (size_t i = base; i < stack->size(); ++i) {
    visit_tensors((*stack)[i], [&](const at::Tensor& operand) {
      if (!on_unimem(operand)) return;
      if (!first) first = operand.device();
      loan->declare(operand, Loan::Role::Writes);
      if (engine && i == base) written.push_back(operand);
    });
  }
  loan->open();
  for (size_t i = base; i < stack->size(); ++i) {
    change_tensors((*stack)[i], [&](const at::Tensor& operand) {
      if (!on_unimem(operand)) return operand;
      const at::Tensor& alias = loan->alias_of(operand);
      if (!is_dense(operand)) sparse.push_back({operand, alias});
      for_each_part(alias, [&](const at::Tensor& part) {
        if (engine) return;
        export_while_it_lives(part.storage());
        exported.push_back(part.storage().getWeakStorageImpl());
      });
      return alias;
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
  c10::IValue* returned = nullptr;
  for (size_t i = base; i < stack->size(); ++i) {
    if ((*stack)[i].isCustomClass()) returned = &(*stack)[i];
    change_tensors((*stack)[i],
                   [&](const at::Tensor& result) { return loan->take_back(result, c10::kCPU); });
  }
  using Work = c10::intrusive_ptr<c10d::Work>;
  const Work work = returned ? returned->toCustomClass<c10d::Work>() : Work();
  const std::string& name = op.schema().name();
  if (engine && work) {
    *returned = Work(c10::make_intrusive<WorkOnGpu>(work, as_side_work(loan, work), written));
  } else if (work) {
    *returned = Work(c10::make_intrusive<LentWork>(work, device, sparse, exported, clones));
  } else if (engine && (name == "c10d::send" || name == "c10d::recv_")) {
    as_side_work(loan, work);
  } else {
    loan->finish();
    clones->copy_back();
  }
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
