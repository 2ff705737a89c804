#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>

#include <memory>

namespace unimem {

// Pairs of an owner and its alias, found by either one. Hashed once it is long, since one op can
// bring thousands of operands. of_alias() is for when every entry has its alias.
template <typename Entry>
class LoanTable {
 public:
  Entry* of_owner(const void* owner) { return find<&Entry::owner_key>(by_owner_, owner); }
  Entry* of_alias(const void* alias) { return find<&Entry::alias_key>(by_alias_, alias); }

  Entry& add(Entry entry) { return entries_.emplace_back(std::move(entry)); }

  void keep_first(size_t count) {
    entries_.erase(entries_.begin() + count, entries_.end());
    for (Index* index : {by_owner_.get(), by_alias_.get()}) {
      for (; index && index->keys.size() > count; index->keys.pop_back()) {
        const auto found = index->positions.find(index->keys.back());
        if (found != index->positions.end() && found->second >= count)
          index->positions.erase(found);
      }
    }
  }
  // For entries that are given other aliases.
  void forget_aliases() { by_alias_.reset(); }

  Entry& operator[](size_t position) { return entries_[position]; }
  size_t size() const { return entries_.size(); }
  auto begin() { return entries_.begin(); }
  auto end() { return entries_.end(); }

 private:
  static constexpr size_t kLongestScan = 16;

  struct Index {
    ska::flat_hash_map<const void*, size_t> positions{/*bucket_count=*/256};
    std::vector<const void*> keys;  // Those of the first entries, which are in `positions`.
  };

  template <auto Key>
  Entry* find(std::unique_ptr<Index>& index, const void* key) {
    if (entries_.size() > kLongestScan) [[unlikely]]
      return look_up<Key>(index, key);
    for (Entry& entry : entries_) {
      if ((entry.*Key)() == key) return &entry;
    }
    return nullptr;
  }

  template <auto Key>
  Entry* look_up(std::unique_ptr<Index>& index, const void* key) {
    if (!index) index = std::make_unique<Index>();
    for (size_t next = index->keys.size(); next < entries_.size(); ++next)
      index->positions.emplace(index->keys.emplace_back((entries_[next].*Key)()), next);
    const auto found = index->positions.find(key);
    return found == index->positions.end() ? nullptr : &entries_[found->second];
  }

  c10::SmallVector<Entry, 6> entries_;
  std::unique_ptr<Index> by_owner_, by_alias_;
};

}  // namespace unimem
