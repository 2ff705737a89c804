// Lends unimem tensors to a CPU kernel for one call, and brings back what the kernel did to them.
//
// Note [Lent aliases keep their identity]
// Kernels compare operands: to refuse overlapping ones, or to skip a copy onto itself. So a tensor
// passed twice gets one alias, tensors on one storage get one alias storage, and an alias of shared
// bytes joins their reference count, by which torch recognises the other owners.
#pragma once

#include "tensor/loan_table.h"

namespace unimem {

class Loan {
 public:
  enum class Aliases {
    Borrow,  // Cheaper, and enough for torch's own kernels.
    Own,     // For any other code, which might move an operand and keep the result.
  };

  explicit Loan(Aliases aliases) : aliases_(aliases) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  // Makes any alias that the kernel kept an owner of its bytes.
  ~Loan();

  // A CPU tensor over the same bytes.
  at::Tensor lend(at::Tensor owner, bool written);
  c10::Storage lend(const c10::Storage& owner);

  // Carries resizes and changes of stride or storage over to the owners. Call it once the kernel
  // has returned, and before adopt().
  void settle();
  // The same for a kernel that threw. torch sets a new shape before it finds the bytes for it, so
  // an owner whose alias could not grow keeps its old shape, and stays safe to use.
  void settle_after_error();

  // The kernel's result as a tensor on `device`, without a copy.
  at::Tensor adopt(at::Tensor result, c10::Device device);

 private:
  struct LentStorage {
    c10::Storage owner;
    c10::Storage alias;
    const void* data;  // Where the bytes were when they were lent.
    bool borrowed;     // The alias points at the bytes without owning them.

    const void* owner_key() const { return owner.unsafeGetStorageImpl(); }
    const void* alias_key() const { return alias.unsafeGetStorageImpl(); }
  };

  void settle_storages();
  void settle_tensor(const LentTensor& lent);
  bool was_changed(const LentTensor& lent);
  at::Tensor rebuild_on(const at::Tensor& native, c10::Device device);

  const Aliases aliases_;
  LoanTable<LentStorage> storages_;
  LoanTable<LentTensor> tensors_;
};

}  // namespace unimem
