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

struct LentTensor {
  at::Tensor owner;
  at::Tensor alias;
  bool written;

  const void* owner_key() const { return owner.unsafeGetTensorImpl(); }
  const void* alias_key() const { return alias.unsafeGetTensorImpl(); }
};

}  // namespace unimem
