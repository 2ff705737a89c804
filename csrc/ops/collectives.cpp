// torch.distributed's ops, run by the group's CPU backend on aliases.
//
// Note [Gloo's threads hold no Python object]
// A gloo thread drops its operands when it is done. Dropping a tensor that Python has seen takes
// the GIL, which the main thread may hold while it joins that thread. So gloo gets aliases, which
// own the bytes, and nothing that its threads can reach holds the caller's tensors.
#include "ops/register.h"

#ifdef USE_DISTRIBUTED
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "bridge/arguments.h"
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

// The backend's work, with its results on the device.
class LentWork final : public c10d::Work {
 public:
  LentWork(c10::intrusive_ptr<c10d::Work> work, c10::Device device,
           std::vector<SparseOperand> sparse)
      : c10d::Work(/*rank=*/-1, work->retrieveOpType()),
        work_(std::move(work)),
        device_(device),
        sparse_(std::move(sparse)) {}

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

  bool isSuccess() const override { return work_->isSuccess(); }
  std::exception_ptr exception() const override { return work_->exception(); }
  int sourceRank() const override { return work_->sourceRank(); }
  void synchronize() override { work_->synchronize(); }
  void abort() override { work_->abort(); }
  c10::intrusive_ptr<c10::ivalue::Future> getFutureResult() override {
    return work_->getFutureResult();
  }
  float getDuration() const override { return work_->getDuration(); }
  uint64_t getSequencenumber() const override { return work_->getSequencenumber(); }

 private:
  // A sparse result has new indices and values, which only the alias has been given.
  void bring_back() {
    std::unique_lock lock(mutex_);
    const std::vector<SparseOperand> sparse = std::exchange(sparse_, {});
    lock.unlock();
    for (const SparseOperand& lent : sparse)
      become(lent.owner, shared_alias(lent.alias, lent.owner.device()));
  }

  const c10::intrusive_ptr<c10d::Work> work_;
  const c10::Device device_;
  std::vector<SparseOperand> sparse_;
};

void run_collective(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) {
  const size_t base = stack->size() - op.schema().arguments().size();
  Loan loan(/*engine=*/nullptr, Loan::Term::Open);
  std::optional<c10::Device> first;
  std::vector<SparseOperand> sparse;
  // These schemas mark no writes, and the work outlasts the call, so every alias shares its bytes.
  for (size_t i = base; i < stack->size(); ++i) {
    visit_tensors((*stack)[i], [&](const at::Tensor& operand) {
      if (!on_unimem(operand)) return;
      if (!first) first = operand.device();
      loan.declare(operand, Loan::Role::Writes);
    });
  }
  loan.open();
  for (size_t i = base; i < stack->size(); ++i) {
    change_tensors((*stack)[i], [&](const at::Tensor& operand) {
      if (!on_unimem(operand)) return operand;
      if (!is_dense(operand)) sparse.push_back({operand, loan.alias_of(operand)});
      return loan.alias_of(operand);
    });
  }
  const c10::Device device = *first;
  {
    const ResultScope staging(device);
    op.redispatchBoxed(keys_on(keys, c10::kCPU), stack);
  }
  for (size_t i = base; i < stack->size(); ++i) {
    c10::IValue& value = (*stack)[i];
    if (value.isCustomClass()) {
      if (auto work = value.toCustomClass<c10d::Work>()) {
        value = c10::intrusive_ptr<c10d::Work>(
            c10::make_intrusive<LentWork>(std::move(work), device, sparse));
      }
    }
    change_tensors(value,
                   [&](const at::Tensor& result) { return loan.take_back(result, c10::kCPU); });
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
