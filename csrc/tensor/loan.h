// Lends unimem tensors to an engine's kernels, and brings back what those did and made.
// See Note [Engines may be late and elsewhere].
//
// Note [Lent aliases keep their identity]
// Kernels compare operands: to refuse overlapping ones, or to skip a copy onto itself. So a tensor
// passed twice gets one alias, tensors on one storage get one alias storage, and a CPU alias of
// shared bytes joins their reference count, by which torch recognises the other owners.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <span>
#include <unordered_set>

#include "tensor/spare_aliases.h"
#include "tensor/staging.h"

namespace unimem {

// Pairs of an owner and its alias, found by either one. Hashed once it is long, since one op can
// bring thousands of operands.
template <typename Entry>
class LoanTable {
 public:
  Entry* of_owner(const void* owner) { return find<&Entry::owner_key>(by_owner_, owner); }
  Entry* of_alias(const void* alias) { return find<&Entry::alias_key>(by_alias_, alias); }

  Entry& add(Entry entry) { return entries_.emplace_back(std::move(entry)); }

  Entry& operator[](size_t position) { return entries_[position]; }
  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }

 private:
  static constexpr size_t kLongestScan = 16;

  struct Index {
    ska::flat_hash_map<const void*, size_t> positions{/*bucket_count=*/256};
    size_t covered = 0;
  };

  template <auto Key>
  Entry* find(std::optional<Index>& index, const void* key) {
    if (entries_.size() <= kLongestScan) {
      for (Entry& entry : entries_) {
        if ((entry.*Key)() == key) return &entry;
      }
      return nullptr;
    }
    if (!index) index.emplace(Index{});
    for (size_t& next = index->covered; next < entries_.size(); ++next) {
      index->positions.emplace((entries_[next].*Key)(), next);
    }
    const auto found = index->positions.find(key);
    return found == index->positions.end() ? nullptr : &entries_[found->second];
  }

  c10::SmallVector<Entry, 4> entries_;
  std::optional<Index> by_owner_, by_alias_;
};

struct LentTensor {
  at::Tensor owner;
  at::Tensor alias;
  bool written;
  size_t storage = 0;  // Its position among the loan's, if it is dense.

  const void* owner_key() const { return owner.unsafeGetTensorImpl(); }
  const void* alias_key() const { return alias.unsafeGetTensorImpl(); }
};

// A dense operand that its engine reaches in place, and that shares written bytes with no other
// storage. The loan's tables could tell a kernel nothing about it, so it enters them only if the
// kernel changes its shape or returns a view.
struct PlainOperand {
  // A tensor's insides. Following the pointers to them anew at each step would be much of a call.
  struct Insides {
    c10::TensorImpl* tensor;
    c10::StorageImpl* storage;
  };

  PlainOperand(const at::Tensor& owner, Insides owned, bool written, void* data)
      : owner(&owner), owned(owned), written(written), bytes{data, 0} {}

  const at::Tensor* owner;
  Insides owned;
  bool written;
  NativeBytes bytes;
  const at::Tensor* alias = nullptr;
  Insides lent = {};                             // As they were when it was lent.
  const at::Tensor* first_on_storage = nullptr;  // The alias whose storage this one has.
};

class Loan {
 public:
  enum class Term {
    TorchKernel,  // One call of torch's own code, for which an alias need not own its bytes.
    OtherKernel,  // One call of code that may move an operand, or write one without saying so.
    Open,         // For work that we do not launch. It starts and ends with a wait, aliases own
                  // their bytes and cannot grow on a GPU, and it may end on another thread.
  };
  enum class Outcome { Returned, Threw };
  enum class Aliases {
    Whole,
    Bare,  // With no key above the engine's, no version counter and no need of a gradient.
  };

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

  // Fills in each one's alias, for Term::TorchKernel. They must outlive the loan, be its only
  // operands, and be no more than has_spares() allows.
  void lend(std::span<PlainOperand> operands, Aliases kind);
  // After that, if one is written on the storage of another. For the cpu engine.
  void join_storages();
  bool has_spares(size_t count) const { return spares_ && spares_->left() >= count; }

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

  // Made on first use, which a plain call seldom comes to.
  struct Tables {
    [[gnu::noinline]] Tables() {}
    [[gnu::noinline]] ~Tables() {}

    LoanTable<LentStorage> storages;
    LoanTable<LentTensor> tensors;
  };

  Tables& tables() { return tables_ ? *tables_ : tables_.emplace(); }
  at::Tensor dense_alias(const at::Tensor& owner, const LentStorage& storage);
  at::Tensor structured_alias(const at::Tensor& owner);
  LentStorage& lend_storage(const c10::Storage& owner, size_t itemsize);
  LentStorage& lend_to_cpu(const c10::Storage& owner);
  LentStorage& share_with_cpu(const c10::Storage& owner);
  LentStorage& lend_to_gpu(const c10::Storage& owner, size_t itemsize);
  LentStorage& borrow(const c10::Storage& owner, NativeBytes bytes);
  const at::Tensor& spare_over(c10::StorageImpl& owner, NativeBytes bytes);
  c10::Allocator* allocator_to_grow(bool resizable, NativeBytes bytes) const;
  void part_storages();
  void enter_plain_operands();
  void keep_host_away();
  void settle(Outcome outcome);
  void drop_aliases();
  bool settle_resized(PlainOperand& operand);
  void settle_storage(LentStorage& lent);
  void settle_tensor(const LentTensor& lent);
  bool still_shows_parts(const at::Tensor& alias, const at::Tensor& owner);
  void adopt(const at::Tensor& fresh, c10::Device device);
  at::Tensor take_back_alias(const at::Tensor& native, c10::Device device);

  Engine* const engine_;
  const c10::Device device_;
  const Term term_;
  SpareAliases* const spares_;
  const size_t first_spare_;
  std::span<PlainOperand> plain_, joined_;
  std::optional<Tables> tables_;
};

// An open loan's two ends, for lend() and for compiled graphs.

// Aliases that may be written. `returned` has the positions of those that a result may view. On the
// cpu engine the loan does not keep the others alive.
std::vector<at::Tensor> lend_all(Loan& loan, const std::vector<at::Tensor>& tensors,
                                 const std::unordered_set<size_t>& returned);

// Native results as tensors on `device`. Those that are, or view, each other or an operand still do
// afterwards. See Note [A retag looks unshared].
std::vector<at::Tensor> take_back_all(Loan& loan, const std::vector<at::Tensor>& results,
                                      c10::Device device);

}  // namespace unimem
