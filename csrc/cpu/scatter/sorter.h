// Two stable sorts that bring the entries of each destination together. params.h defines the terms.
#pragma once

#include <numeric>

#include "cpu/scatter/params.h"
#include "cpu/scatter/slots.h"

namespace redux::cpu {

// A counting sort over the slots of one line (slots.h). The destinations come out in the order in
// which they first appear, so no destination is visited that no entry names.
class Sorter {
 public:
  explicit Sorter(const Scatter& scatter)
      : entries_(scatter.entries.size), slots_(scatter.destinations, entries_) {}

  // Returns how many int64 `sort` needs.
  int64_t scratch_size() const { return slots_.scratch_size() + 2 * slots_.count(); }

  // Puts `item_of(entry)` for the entries of a destination side by side in `items`, in their order.
  // Then it calls `visit(destination, its first item, count)` for each destination.
  template <class Item, class ItemOf, class Visit>
  REDUX_INLINE void sort(const IndexLine& index, int64_t* scratch, Item* items, ItemOf item_of,
                         Visit visit) {
    struct Group {
      int64_t size;  // It is negated until the group has been given its range of `items`.
      int64_t filled_to;
    };
    Group* const groups = reinterpret_cast<Group*>(scratch + slots_.scratch_size());
    slots_.start_line(scratch);
    std::fill_n(groups, slots_.count(), Group{});
    const Slots slots = slots_;  // A local copy can stay in registers.
    index.for_each(
        entries_, [&](int64_t, int64_t destination) { --groups[slots.slot_of(destination)].size; });
    int64_t reserved = 0;
    index.for_each(entries_, [&](int64_t entry, int64_t destination) {
      Group& group = groups[slots.slot_of(destination)];
      if (group.size < 0) {
        group = {-group.size, reserved};
        reserved += group.size;
      }
      items[group.filled_to++] = item_of(entry);
    });
    // An entry is its destination's first if that group lies beyond all that have been visited.
    for (int64_t entry = 0, visited = 0; visited < entries_; ++entry) {
      const int64_t destination = index[entry];
      const Group& group = groups[slots_.slot_of(destination)];
      if (group.filled_to <= visited) continue;
      visit(destination, items + visited, group.size);
      visited += group.size;
    }
  }

 private:
  int64_t entries_;
  Slots slots_;
};

template <class T>
struct Entry {
  uint64_t destination;
  T value;
};

// Sorts a line whose hash table would not fit the cache. The passes alternate between `entries` and
// `spare`, and it returns the one that ends up sorted.
template <class T>
Entry<T>* radix_sort(Entry<T>* entries, Entry<T>* spare, int64_t count, uint64_t last_destination) {
  constexpr int kDigitBits = 9, kDigits = 1 << kDigitBits;
  for (int shift = 0; shift < 64 && last_destination >> shift; shift += kDigitBits) {
    const auto digit = [&](int64_t i) { return (entries[i].destination >> shift) % kDigits; };
    int64_t starts[kDigits] = {};
    for (int64_t i = 0; i < count; ++i) ++starts[digit(i)];
    std::exclusive_scan(starts, starts + kDigits, starts, int64_t(0));
    for (int64_t i = 0; i < count; ++i) spare[starts[digit(i)]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace redux::cpu
