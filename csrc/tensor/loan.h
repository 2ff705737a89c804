// Lends unimem tensors to an engine's kernels, and brings back what those did and made.
// See Note [Engines may be late and elsewhere].
//
// Note [Lent aliases keep their identity]
// Kernels compare operands: to refuse overlapping ones, or to skip a copy onto itself. So a tensor
// passed twice gets one alias, and tensors on one storage get one alias storage.
#pragma once

#include <ATen/core/Tensor.h>

#include <list>
#include <unordered_set>

#include "engines/reach.h"
#include "tensor/loan_table.h"
#include "tensor/spare_aliases.h"
#include "tensor/staging.h"

namespace unimem {

// Its steps come in order: declare() for each operand, open(), alias_of(), the kernel, finish() and
// take_back().
class Loan {
 public:
  enum class Term {
    TorchKernel,  // One call of torch's own code, for which an alias need not own its bytes.
    OtherKernel,  // One call of code that may move an operand, or write one without saying so.
    // In the open-ended ones, aliases own their bytes and cannot grow on a GPU.
    Queued,  // Any work that is queued on the engine's stream, under a queue::Launch.
    Open,    // Work on any stream. It starts and ends with a wait, and may end on another thread.
  };
  enum class Outcome { Returned, Threw };
  // What the kernel does with an operand.
  enum class Role : uint8_t {
    Reads,
    Reshapes,  // It changes the tensor's shape or storage, and none of its bytes.
    Writes,
    Fills,  // It writes every element, and reads none.
  };

  // A null `engine` is the cpu engine.
  Loan(Engine* engine, Term term);
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  // Makes any alias that a kernel kept an owner of its bytes.
  ~Loan();

  Engine* engine() const { return engine_; }

  // Unless the loan is open-ended, the caller keeps these alive for as long as the loan.
  void declare(const at::Tensor& owner, Role role);
  void declare(const c10::Storage& owner) { declare_storage(owner, Intent::Read, /*itemsize=*/1); }

  // Says of a declared tensor that the kernel reads only so many bytes of it.
  void note_lookup(const at::Tensor& table, size_t nbytes);

  // Says of a declared tensor that it is a convolution's weight.
  void note_filters(const at::Tensor& weight);

  // Passes the door. See Note [Two doors]. A kernel that touches no bytes waits for no GPU.
  void open(bool leaves_bytes_alone = false);

  // A tensor on the engine's device over the same bytes or, if the engine cannot reach those, over
  // a counted copy.
  const at::Tensor& alias_of(const at::Tensor& owner);
  const c10::Storage& alias_of(const c10::Storage& owner);

  // Says that Inductor is to replay the work as a CUDA graph, whose results stay its own. False if
  // it must not, since an operand would have another address at the next call.
  bool try_graphing() { return is_graphed_ = may_be_graphed_; }
  bool is_graphed() const { return is_graphed_; }

  // For an open-ended loan: lets other tensors be freed before it ends, where that is safe.
  void keep_only(const std::vector<at::Tensor>& owners);

  // Call it once the kernel has returned or thrown. It waits for a GPU if the host could otherwise
  // race it, and carries resizes, changes of stride or storage and staged values over to the
  // owners.
  void finish(Outcome outcome);

  // A kernel's result as a tensor on `device`. An alias becomes its owner again.
  at::Tensor take_back(at::Tensor result, c10::Device device);

 private:
  using TensorPointer = c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;

  struct LentTensor {
    c10::TensorImpl* owner;
    Role role;
    size_t storage;                     // Its position among the loan's, if it is dense.
    const at::Tensor* spare = nullptr;  // Its alias, unless that is `made`.
    at::Tensor made = {};

    const at::Tensor& alias() const { return spare ? *spare : made; }
    at::Tensor owning() const { return at::Tensor(TensorPointer::reclaim_copy(owner)); }
    const void* owner_key() const { return owner; }
    const void* alias_key() const { return alias().unsafeGetTensorImpl(); }
  };

  struct LentStorage {
    c10::StorageImpl* owner;
    SpareAliases::Spare* spare = nullptr;  // Has its alias, unless that is `made`.
    c10::Storage made = {};
    const void* data = nullptr;  // What the alias pointed at when it was lent.
    size_t offset = 0;           // Of the owner's first byte in the alias.
    bool has_lent_spare = false;

    const c10::Storage& alias() const { return made || !spare ? made : spare->storage; }
    c10::Storage owning() const {
      return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(owner);
    }
    const void* owner_key() const { return owner; }
    const void* alias_key() const { return alias().unsafeGetStorageImpl(); }
  };

  // What few loans need.
  struct Extras {
    std::vector<at::Tensor> tensors;  // These two are only kept alive.
    std::vector<c10::Storage> storages;
    std::vector<WeakStorage> forgotten;  // No other storage gets their addresses meanwhile.
    std::vector<std::unique_ptr<Stage>> stages;
    std::list<OpenWriter> written_blocks;
    Access readers;  // Of an open-ended loan's aliases, which are holders.
  };

  bool is_open_ended() const { return term_ >= Term::Queued; }
  bool may_forget(size_t position);
  Extras& extras() { return *(extras_ ? extras_ : extras_ = std::make_unique<Extras>()); }
  size_t declare_storage(const c10::Storage& owner, Intent intent, size_t itemsize);
  void point_alias(LentStorage& lent, NativeBytes bytes);
  void open_for_engine();
  void make_aliases_holders();
  bool takes_spare(const at::Tensor& owner, LentStorage& storage);
  at::Tensor new_alias(const at::Tensor& owner, const LentStorage& storage);
  at::Tensor structured_alias(const at::Tensor& owner);
  void own_if_kept(const LentStorage& lent, const c10::Storage& alias);
  void restore_unwritten(Outcome outcome);
  void settle_growth(LentStorage& lent);
  void settle_tensor(const LentTensor& lent, Outcome outcome);
  bool still_shows_parts(const at::Tensor& alias, const at::Tensor& owner);
  void adopt(const at::Tensor& fresh, c10::Device device);
  at::Tensor take_back_alias(const at::Tensor& native, c10::Device device);

  Engine* const engine_;
  const c10::Device device_;
  const Term term_;
  SpareAliases* const spares_;
  const size_t first_spare_;
  bool is_finished_ = false, may_be_graphed_ = false, is_graphed_ = false;
  LoanTable<LentTensor> tensors_;
  LoanTable<LentStorage> storages_;  // The first ones are those of the access, in its order.
  c10::SmallVector<Location, 6> locations_;
  std::unique_ptr<Extras> extras_;
  Access access_;
};

// An open-ended loan's two ends, for lend() and for compiled graphs.

// `written` has the positions of the tensors that may be written, and `returned` of those that a
// result may view. The loan need not keep the others alive.
std::vector<at::Tensor> lend_all(Loan& loan, const std::vector<at::Tensor>& tensors,
                                 const std::unordered_set<size_t>& written,
                                 const std::unordered_set<size_t>& returned);

// Native results as tensors on `device`. Those that are, or view, each other or an operand still do
// afterwards. See Note [A retag looks unshared].
std::vector<at::Tensor> take_back_all(Loan& loan, const std::vector<at::Tensor>& results,
                                      c10::Device device);

}  // namespace unimem
