#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace fuseline {

/// A hash table for nested scopes: newer items hide older ones, and leave first. It lies in two
/// arrays, since an allocation per item would be most of the cost of parsing a long graph.
template <class Item>
class ScopedTable {
 public:
  size_t size() const { return entries_.size(); }

  /// The newest item with this hash that `matches`, or null. It is valid until the table changes.
  template <class Predicate>
  const Item* find(uint32_t hash, Predicate matches) const {
    for (uint32_t link = buckets_[bucket_of(hash)]; link != 0; link = entries_[link - 1].older) {
      const Entry& entry = entries_[link - 1];
      if (entry.hash == hash && matches(entry.item)) return &entry.item;
    }
    return nullptr;
  }

  void push(uint32_t hash, Item item) {
    if (size() == buckets_.size()) reserve(2 * size());
    entries_.push_back({std::move(item), hash, 0});
    link(size() - 1);
  }

  /// Forgets all but the oldest `count` items.
  void truncate(size_t count) {
    for (; size() > count; entries_.pop_back()) {
      buckets_[bucket_of(entries_.back().hash)] = entries_.back().older;
    }
  }

  void reserve(size_t count) {
    size_t buckets = buckets_.size();
    while (buckets < count) buckets *= 2;
    entries_.reserve(count);
    buckets_.assign(buckets, 0);
    for (size_t index = 0; index < size(); ++index) link(index);
  }

 private:
  struct Entry {
    Item item;
    uint32_t hash;
    uint32_t older;  ///< One more than the index of the next entry in its bucket, or 0.
  };

  size_t bucket_of(uint32_t hash) const { return hash & (buckets_.size() - 1); }

  void link(size_t index) {
    entries_[index].older = std::exchange(buckets_[bucket_of(entries_[index].hash)], index + 1);
  }

  std::vector<Entry> entries_;
  std::vector<uint32_t> buckets_ = std::vector<uint32_t>(64);
};

}  // namespace fuseline
