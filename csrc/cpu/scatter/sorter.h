// Two stable sorts that bring the entries of each destination together. params.h defines the terms.
#pragma once

#include <numeric>

#include "cpu/scatter/params.h"
#include "cpu/scatter/slots.h"

namespace redux::cpu {

// The groups of one line, in the order in which their destinations first appear. Group g goes to
// destinations[g], and has the entries from starts[g] to starts[g + 1] in `order`.
struct Groups {
  int64_t *order, *destinations, *starts;
  int64_t count = 0, longest = 0;

  // Returns how many int64 the constructor needs.
  static int64_t scratch_size(int64_t entries, const Slots& slots) {
    return 3 * entries + 1 + slots.count() + slots.scratch_size();
  }

  // This is a counting sort over slots, so it visits no destination that no entry names.
  Groups(const IndexLine& index, int64_t entries, Slots slots, int64_t* scratch)
      : order(scratch), destinations(order + entries), starts(destinations + entries) {
    // A slot's cursor is its group's negated size at first, and then its next position in `order`.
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

// Sorts a line digit by digit. The passes alternate between `entries` and `spare`, and it returns
// the one that ends up sorted. A pass visits every digit, so a short line takes narrow digits.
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
