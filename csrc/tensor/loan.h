// Lends unimem tensors to an engine's kernels, and brings back what those did and made.
// See Note [Engines may be late and elsewhere].
//
// Note [Lent aliases keep their identity]
// Kernels compare operands: to refuse overlapping ones, or to skip a copy onto itself. So a tensor
// passed twice gets one alias, and tensors on one storage get one alias storage.
#pragma once

#include <ATen/core/Tensor.h>

#include "tensor/loan_table.h"
#include "tensor/reach.h"
#include "tensor/spare_aliases.h"
#include "tensor/staging.h"

namespace unimem {

// What CallLoan and OpenLoan have in common. The steps come in order: declare() for each operand,
// open(), alias_of(), and the kernels.
class Loan {
 public:
  enum class Kernel {
    Torchs,    // It keeps to its operands' elements, and an alias need not own its bytes.
    Declared,  // It may reach all of an operand's storage, and writes only what it is said to.
    Other,     // It may also write an operand without saying so.
  };
  // What the kernel does with an operand.
  enum class Role : uint8_t {
    Reads,
    Reshapes,  // It changes the tensor's shape or storage, and none of its bytes.
    Writes,
    Fills,  // It writes every element, and reads none.
  };

  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;

  Engine* engine() const { return engine_; }

  static void check_dtype(const Engine* engine, const at::Tensor& tensor);

  void declare(const at::Tensor& owner, Role role);
  void declare(const c10::Storage& owner) { declare_storage(owner, Intent::Read, /*itemsize=*/1); }

  // Says of a declared tensor that the kernel reads only so many bytes of it.
  void note_lookup(const at::Tensor& table, size_t nbytes);

  // Says of a declared tensor that it is a convolution's weight.
  void note_filters(const at::Tensor& weight);

  // A tensor on the engine's device over the same bytes or, if the engine cannot reach those, over
  // a counted copy.
  const at::Tensor& alias_of(const at::Tensor& owner);
  const c10::Storage& alias_of(const c10::Storage& owner);

  // A kernel's result as a tensor on `device`. An alias becomes its owner again.
  at::Tensor take_back(at::Tensor result, c10::Device device);

 protected:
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
    c10::Storage owning() const { return another_reference(*owner); }
    const void* owner_key() const { return owner; }
    const void* alias_key() const { return alias().unsafeGetStorageImpl(); }
  };

  // What few loans need.
  struct Extras {
    std::vector<c10::Storage> storages;  // These are only kept alive.
    std::vector<WeakStorage> forgotten;  // No other storage gets their addresses meanwhile.
    std::vector<std::unique_ptr<Stage>> stages;
  };

  // A null `engine` is the cpu engine. Only a loan for one call has `spares`.
  Loan(Engine* engine, Kernel kernel, SpareAliases* spares);
  ~Loan() = default;

  Extras& extras() { return *(extras_ ? extras_ : extras_ = std::make_unique<Extras>()); }
  void open_for_engine();
  void point_aliases_at_the_host();
  void write_stages_back();
  at::Tensor take_back_alias(const at::Tensor& native, c10::Device device);

  Engine* const engine_;
  const c10::Device device_;
  const Kernel kernel_;
  SpareAliases* const spares_;
  bool is_graphed_ = false;
  LoanTable<LentTensor> tensors_;
  LoanTable<LentStorage> storages_;  // The first ones are those of the uses, in their order.
  c10::SmallVector<Location, 6> locations_;
  std::unique_ptr<Extras> extras_;
  Uses uses_;

 private:
  size_t declare_storage(const c10::Storage& owner, Intent intent, size_t itemsize);
  void point_alias(LentStorage& lent, NativeBytes bytes);
  bool takes_spare(const at::Tensor& owner, LentStorage& storage);
  at::Tensor new_alias(const at::Tensor& owner, const LentStorage& storage);
  at::Tensor structured_alias(const at::Tensor& owner);
  void adopt(const at::Tensor& fresh, c10::Device device);
};

}  // namespace unimem
