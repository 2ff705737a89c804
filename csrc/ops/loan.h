// Lends unimem tensors to a CPU kernel for one call, and brings back what the kernel did to them.
//
// Note [Lent aliases keep their identity]
// Kernels compare operands: to refuse overlapping ones, or to skip a copy onto itself. So a tensor
// passed twice gets one alias, tensors on one storage get one alias storage, and an alias of shared
// bytes joins their reference count, by which torch recognises the other owners.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

namespace unimem {

// Pairs of an owner and its alias, found by either one. Hashed once it is long, since one op can
// bring thousands of operands.
template <typename Entry>
class LoanTable {
 public:
  Entry* find(const void* owner_or_alias) {
    if (index_) {
      const auto found = index_->find(owner_or_alias);
      return found == index_->end() ? nullptr : &entries_[found->second];
    }
    for (Entry& entry : entries_) {
      if (entry.owner_key() == owner_or_alias || entry.alias_key() == owner_or_alias) return &entry;
    }
    return nullptr;
  }

  Entry& add(Entry entry) {
    entries_.push_back(std::move(entry));
    if (entries_.size() > kLongestScan) {
      if (!index_) index_.emplace();
      for (; indexed_ < entries_.size(); ++indexed_) {
        index_->emplace(entries_[indexed_].owner_key(), indexed_);
        index_->emplace(entries_[indexed_].alias_key(), indexed_);
      }
    }
    return entries_.back();
  }

  size_t size() const { return entries_.size(); }
  Entry& operator[](size_t position) { return entries_[position]; }
  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }

 private:
  static constexpr size_t kLongestScan = 16;

  c10::SmallVector<Entry, 4> entries_;
  std::optional<ska::flat_hash_map<const void*, size_t>> index_;
  size_t indexed_ = 0;
};

class Loan {
 public:
  Loan() = default;
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  // Makes any alias that the kernel kept an owner of its bytes.
  ~Loan();

  // A CPU tensor over the same bytes.
  at::Tensor lend(at::Tensor owner, bool written);
  c10::Storage lend(const c10::Storage& owner);

  // Carries resizes and changes of stride or storage over to the owners. Call it once the kernel
  // has ended, however it ended, and before adopt().
  void settle();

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

  struct LentTensor {
    at::Tensor owner;
    at::Tensor alias;
    bool written;

    const void* owner_key() const { return owner.unsafeGetTensorImpl(); }
    const void* alias_key() const { return alias.unsafeGetTensorImpl(); }
  };

  bool was_changed(const LentTensor& lent);
  at::Tensor rebuild_on(const at::Tensor& native, c10::Device device);

  LoanTable<LentStorage> storages_;
  LoanTable<LentTensor> tensors_;
};

}  // namespace unimem
