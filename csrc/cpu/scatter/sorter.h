// Brings the entries of each place together, and keeps their order.
#pragma once

#include <numeric>

#include "cpu/scatter/slots.h"

namespace redux::cpu {

// Sorts the entries of one line at a time by their places.
class Sorter {
 public:
  explicit Sorter(const Scatter& s) : entries_(s.entries.size), slots_(s.places, entries_) {}

  int64_t room() const { return slots_.room() + 2 * slots_.count(); }

  // Puts `item_of(entry)` for the entries of a place side by side in `items`, in their order. Then
  // it calls `take(place, first item, count)`.
  template <class Item, class ItemOf, class Take>
  REDUX_INLINE void sort(const IndexLine& index, int64_t* room, Item* items, ItemOf item_of,
                         Take take) {
    struct Group {
      int64_t size, filled_to;  // Until the group starts to be filled, its size is negated.
    };
    Group* const groups = reinterpret_cast<Group*>(room + slots_.room());
    slots_.start_line(room);
    std::fill_n(groups, slots_.count(), Group{});
    const Slots slots = slots_;
    index.for_each(entries_, [&](int64_t, int64_t place) { --groups[slots.slot_of(place)].size; });
    int64_t used = 0;
    index.for_each(entries_, [&](int64_t entry, int64_t place) {
      Group& group = groups[slots.slot_of(place)];
      if (group.size < 0) group = {-group.size, used}, used += group.size;
      items[group.filled_to++] = item_of(entry);
    });
    for (int64_t entry = 0, done = 0; done < entries_; ++entry) {
      const int64_t place = index[entry];
      const Group& group = groups[slots_.slot_of(place)];
      if (group.filled_to > done) take(place, items + done, group.size), done += group.size;
    }
  }

 private:
  int64_t entries_;
  Slots slots_;
};

template <class T>
struct Entry {
  uint64_t place;
  T value;
};

// For a line whose hash table would not fit the cache. Returns `entries` or `spare`, whichever ends
// up sorted.
template <class T>
Entry<T>* radix_sort(Entry<T>* entries, Entry<T>* spare, int64_t count, uint64_t last_place) {
  constexpr int kBits = 9, kDigits = 1 << kBits;
  for (int shift = 0; shift < 64 && last_place >> shift; shift += kBits) {
    int64_t starts[kDigits] = {};
    for (int64_t i = 0; i < count; ++i) ++starts[(entries[i].place >> shift) % kDigits];
    std::exclusive_scan(starts, starts + kDigits, starts, int64_t(0));
    for (int64_t i = 0; i < count; ++i)
      spare[starts[(entries[i].place >> shift) % kDigits]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace redux::cpu
