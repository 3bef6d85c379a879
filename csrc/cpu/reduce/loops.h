// A table of function pointers to the few flat loops that are compiled for each reducer.
//
// A recipe describes a reduction in three steps: "lift" an element to an accumulator, "combine" two
// accumulators, and "finish" the total. For a 2-norm, those are the square, the addition and the
// square root. A reducer is the code for one recipe (common/reducers.h). "The tree over" some
// values is their total as a binary tree, neighbours first: (a + b) + (c + d).
//
// The kernels for reductions, groups and scans handle every layout by calling these loops. The
// kernels see elements and accumulators only as bytes, so they are compiled once, and not once per
// reducer. Below, `accs` is an array of accumulators, and a row is the elements of one result.
#pragma once

#include "common/recipe.h"

namespace redux::cpu {

// A strip is `count` elements that lie `stride` elements apart. It may run along one row, or across
// many. The elements' positions in their rows are `index`, `index + index_step`, and so on, which
// only argmax and argmin use.
struct Strip {
  const char* first;
  int64_t count, stride, index, index_step;
};

struct Loops {
  int64_t element_size, acc_size;  // In bytes.
  // `ordered` says that the bits depend on the order, as in a float sum or product. `indexed` says
  // that an accumulator carries a position, as in argmax and argmin.
  bool ordered, indexed;
  int64_t padding;  // Its first `element_size` bytes are an element that changes no result.

  // Sets accs[i] = lift(strip[i]).
  void (*lift)(Strip strip, char* accs);
  // Lifts the contiguous row of `length` elements that starts at strip[i] to accs[i *
  // padded_length] onward, and fills the rest of those `padded_length` accumulators with the
  // identity.
  void (*lift_padded)(Strip strip, int64_t length, int64_t padded_length, char* accs);
  // Sets accs[i] to the tree over strip[i] and the next three elements of its row, `gap` apart.
  void (*lift_fours)(Strip strip, int64_t gap, char* accs);
  // Sets accs[i] to the tree over the contiguous elements 8i to 8i + 7, for each i below `count`.
  // `count` must be a multiple of 8. This pointer is null for some reducers.
  void (*lift_eights)(const char* first, int64_t count, char* accs);
  // Does the same over accumulators. It is null if `lift_eights` is.
  void (*combine_eights)(const char* from, int64_t count, char* to);
  // Sets accs[0] to the reduction of a non-empty strip along one row. This pointer is null if
  // `ordered` is true.
  void (*reduce_strip)(Strip strip, char* accs);
  // Builds the next level of a tree: to[i] = combine(from[2i], from[2i + 1]). If `count` is odd,
  // the last accumulator is copied.
  void (*halve)(const char* from, int64_t count, char* to);
  // Sets to[i] = combine(to[i], from[i]).
  void (*merge)(const char* from, int64_t count, char* to);
  // Sets out[offset + i * stride] = finish(accs[i]), for rows of `length` elements.
  void (*store)(const char* accs, int64_t count, void* out, int64_t offset, int64_t stride,
                const Recipe* recipe, int64_t length);

  // Sets `count` accumulators to the total of no elements.
  void lift_padding(int64_t count, char* accs) const {
    lift({reinterpret_cast<const char*>(&padding), count, /*stride=*/0}, accs);
  }
};

// Returns how many of a tree's `count` leaves are in its left subtree, which is the greatest power
// of two below `count`. For example, 5 to 8 leaves give 4. `count` must be at least 2.
inline int64_t left_subtree(int64_t count) {
  return int64_t(1) << (63 - __builtin_clzll(count - 1));
}

// Returns the recipe's loops. They are all null if no reducer is compiled for it.
Loops find_loops(const Recipe& recipe);

}  // namespace redux::cpu
