// Two stable sorts that bring together the entries of a scatter that have the same destination. An
// entry is one element of the index, its destination is the position in the target that it names,
// and a line is the entries along the scattered dim. A line must not be empty.
#pragma once

#include <numeric>

#include "cpu/scatter/params.h"
#include "cpu/scatter/slots.h"

namespace redux::cpu {

// The entries of one line, grouped by destination, with the groups in the order in which their
// destinations first appear. Group g goes to destinations[g], and its entries are those in `order`
// from starts[g] up to starts[g + 1]. For example, the index {7, 2, 7, 7, 2} gives
//
//   destinations = {7, 2}    starts = {0, 3, 5}    order = {0, 2, 3, 1, 4}
struct Groups {
  int64_t *order, *destinations, *starts;
  int64_t count = 0, longest = 0;  // The number of groups, and the size of the largest.

  // Returns the number of int64 elements that the constructor needs in `scratch`.
  static int64_t scratch_size(int64_t entries, const Slots& slots) {
    return 3 * entries + 1 + slots.count() + slots.scratch_size();
  }

  // Sorts a line, and keeps the arrays in `scratch`. This is a counting sort with one counter per
  // slot (slots.h), so its cost does not grow with the size of the target.
  Groups(const IndexLine& index, int64_t entries, Slots slots, int64_t* scratch)
      : order(scratch), destinations(order + entries), starts(destinations + entries) {
    // After the first pass, a slot's cursor is its group's size, negated. From the group's first
    // entry in the second pass on, it is the group's next free position in `order`.
    int64_t* const cursors = starts + entries + 1;
    std::fill_n(cursors, slots.count(), 0);
    slots.start_line(cursors + slots.count());
    index.for_each(entries,
                   [&](int64_t, int64_t destination) { --cursors[slots.slot_of(destination)]; });
    starts[0] = 0;
    index.for_each(entries, [&](int64_t entry, int64_t destination) {
      int64_t& cursor = cursors[slots.slot_of(destination)];
      if (cursor < 0) {
        const int64_t size = -cursor;
        cursor = starts[count];
        destinations[count] = destination;
        starts[++count] = cursor + size;
        longest = std::max(longest, size);
      }
      order[cursor++] = entry;
    });
  }
};

template <class T>
struct Entry {
  uint64_t destination;
  T value;
};

// Sorts `count` entries by destination, from the lowest digit up. No destination may exceed
// `last_destination`. The passes alternate between `entries` and `spare`, and the function returns
// the array that ends up sorted. Each pass has a counter for every value of a digit, so a short
// line uses digits of fewer bits: one more than the bits of `count`.
template <class T>
Entry<T>* radix_sort(Entry<T>* entries, Entry<T>* spare, int64_t count, uint64_t last_destination) {
  constexpr int kMostDigitBits = 9;
  const int digit_bits = std::min(65 - __builtin_clzll(count), kMostDigitBits),
            digits = 1 << digit_bits;
  for (int shift = 0; shift < 64 && last_destination >> shift; shift += digit_bits) {
    const auto digit = [&](int64_t i) { return (entries[i].destination >> shift) & (digits - 1); };
    int64_t starts[1 << kMostDigitBits];
    std::fill_n(starts, digits, 0);
    for (int64_t i = 0; i < count; ++i) ++starts[digit(i)];
    std::exclusive_scan(starts, starts + digits, starts, int64_t(0));
    for (int64_t i = 0; i < count; ++i) spare[starts[digit(i)]++] = entries[i];
    std::swap(entries, spare);
  }
  return entries;
}

}  // namespace redux::cpu
