// Lends unimem tensors to an engine's kernels, and brings back what those did and made.
// See Note [Engines may be late and elsewhere].
//
// Note [Lent aliases keep their identity]
// Kernels compare operands: to refuse overlapping ones, or to skip a copy onto itself. So a tensor
// passed twice gets one alias, tensors on one storage get one alias storage, and a CPU alias of
// shared bytes joins their reference count, by which torch recognises the other owners.
#pragma once

#include <ATen/core/IListRef.h>

#include "tensor/loan_table.h"
#include "tensor/spare_aliases.h"
#include "tensor/staging.h"

namespace unimem {

class Loan {
 public:
  enum class Term {
    TorchKernel,  // One call of torch's own code, for which an alias need not own its bytes.
    OtherKernel,  // One call of code that may move an operand, or write one without saying so.
    Open,         // For work that we do not launch. It starts and ends with a wait, aliases own
                  // their bytes and cannot grow on a GPU, and it may end on another thread.
  };
  enum class Outcome { Returned, Threw };

  // A null `engine` is the cpu engine.
  Loan(Engine* engine, Term term);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  // Makes any alias that a kernel kept an owner of its bytes.
  ~Loan();

  Engine* engine() const { return engine_; }

  // A tensor on the engine's device over the same bytes or, if the engine cannot reach those, over
  // a counted copy. A written one must not be copy-on-write.
  at::Tensor lend(at::Tensor owner, bool written);
  c10::Storage lend(const c10::Storage& owner);

  // A short cut for torch's CPU kernels that write nothing and compare no operands. It takes plain
  // dense tensors that outlive the loan, as many as has_spares() allows.
  bool has_spares(size_t count) const { return spares_ && spares_->left() >= count; }
  const at::Tensor& lend_to_read(const at::Tensor& owner);
  at::ITensorListRef lend_to_read(const at::ITensorListRef& owners);

  // Call it once the kernel has returned or thrown, and before take_back(). It waits for a GPU if
  // the host could otherwise race it, and carries resizes, changes of stride or storage and staged
  // values over to the owners.
  void finish(Outcome outcome);

  // A kernel's result as a tensor on `device`. An alias becomes its owner again.
  at::Tensor take_back(at::Tensor result, c10::Device device);

 private:
  struct LentStorage {
    c10::Storage owner;
    c10::Storage alias;
    const void* data;              // What the alias pointed at when it was lent.
    size_t offset = 0;             // Of the owner's first byte in the alias.
    const at::Tensor* spare = {};  // Came with the alias, and is for the first tensor on it.
    bool written = false;
    std::unique_ptr<Stage> stage = {};

    const void* owner_key() const { return owner.unsafeGetStorageImpl(); }
    const void* alias_key() const { return alias.unsafeGetStorageImpl(); }
  };

  LentStorage& lend_storage(const c10::Storage& owner, size_t itemsize);
  LentStorage& lend_to_cpu(const c10::Storage& owner);
  LentStorage& lend_to_gpu(const c10::Storage& owner, size_t itemsize);
  LentStorage& borrow(const c10::Storage& owner, NativeBytes bytes, c10::Allocator* allocator,
                      bool resizable);
  void keep_host_away();
  void settle_storage(LentStorage& lent);
  bool was_changed(const LentTensor& lent);
  at::Tensor rebuild_on(const at::Tensor& native, c10::Device device);

  Engine* const engine_;
  const c10::Device device_;
  const Term term_;
  SpareAliases* const spares_;
  const size_t first_spare_;
  LoanTable<LentStorage> storages_;
  LoanTable<LentTensor> tensors_;
};

}  // namespace unimem
