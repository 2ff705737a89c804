// Lends unimem tensors to a GPU engine's kernel, and brings its results into unified memory.
// See Note [Lent aliases keep their identity] and Note [Engines may be late and elsewhere].
#pragma once

#include "engines/engine.h"
#include "tensor/loan_table.h"

namespace unimem {

// Thrown from inside a kernel that tries to grow an alias, which would part it from its owner.
struct NeedsRoom : c10::Error {
  NeedsRoom(size_t slot, size_t nbytes);

  size_t slot;
  size_t nbytes;
};

class EngineLoan {
 public:
  enum class Term {
    OneOp,    // The queue keeps the bytes for as long as the kernel needs them.
    Unbound,  // The aliases go to the user, so they own the bytes, and any may be written.
  };

  EngineLoan(Engine& engine, Term term) : engine_(engine), term_(term) {}

  // A native tensor over the same bytes or, if they cannot be mapped, over a counted copy.
  at::Tensor lend(const at::Tensor& owner, bool written);

  // Grows the owner that a kernel ran out of room in, for a second try. False if it cannot.
  bool make_room(const NeedsRoom& need);

  // Keeps the operands for a kernel that was launched, and waits for it if the host could otherwise
  // see it at work. Call it however the launch ended.
  void commit();

  // Carries changes of shape, and the values of staged operands, over to the owners.
  void settle();

  // The kernel's result as a tensor on `device`.
  at::Tensor adopt(const at::Tensor& result, c10::Device device);

 private:
  struct LentStorage {
    c10::Storage owner;
    c10::Storage alias;
    size_t offset;  // Of the owner's first byte in the alias.
    bool staged;
    bool written;
    c10::Storage before = {};  // The values that were staged, if the kernel may write them.

    const void* owner_key() const { return owner.unsafeGetStorageImpl(); }
    const void* alias_key() const { return alias.unsafeGetStorageImpl(); }
  };

  LentStorage& lend(const c10::Storage& owner);
  void write_back(const LentStorage& lent);
  LentStorage& bring_home(const c10::Storage& native, c10::Device device);
  at::Tensor rebuild_on(const at::Tensor& native, c10::Device device);

  Engine& engine_;
  const Term term_;
  LoanTable<LentStorage> storages_;
  LoanTable<LentTensor> tensors_;
};

}  // namespace unimem
