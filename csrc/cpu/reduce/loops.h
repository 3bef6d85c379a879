// The few flat loops that a reducer supplies. reduce.cpp builds every layout's tree from them, and
// is itself compiled once for all reducers.
#pragma once

#include "common/recipe.h"

namespace redux::cpu {

// `count` elements, `stride` elements apart, whose places in their rows are `index`,
// `index + index_step`, ...
struct Strip {
  const char* first;
  int64_t count, stride, index, index_step;
};

struct Loops {
  int64_t element_size, acc_size;
  bool ordered, indexed;
  int64_t padding;  // Starts with an element that changes no result.
  // accs[i] = lift(strip[i])
  void (*lift)(Strip strip, char* accs);
  // accs[i * span + j] = lift(element j of the contiguous row that starts at strip[i]), or the
  // identity from `length` on
  void (*lift_padded)(Strip strip, int64_t length, int64_t span, char* accs);
  // accs[i] = the tree over strip[i] and three more elements of its row, `gap` apart
  void (*lift_fours)(Strip strip, int64_t gap, char* accs);
  // accs[i] = the tree over contiguous elements 8i to 8i + 7. `count` is a multiple of 8. May be
  // null.
  void (*lift_eights)(const char* first, int64_t count, char* accs);
  // The same over accumulators. Null if that is.
  void (*combine_eights)(const char* from, int64_t count, char* to);
  // accs[0] = the reduction of a whole strip of one row. Null if there is an order to keep.
  void (*reduce_strip)(Strip strip, char* accs);
  // to[i] = combine(from[2i], from[2i + 1]); an odd last one is copied
  void (*halve)(const char* from, int64_t count, char* to);
  // to[i] = combine(to[i], from[i])
  void (*merge)(const char* from, int64_t count, char* to);
  // out[offset + i * stride] = finish(accs[i])
  void (*store)(const char* accs, int64_t count, void* out, int64_t offset, int64_t stride,
                const Recipe* recipe, int64_t length);

  // accs[i] = lift(padding), which is the total of no elements
  void lift_padding(int64_t count, char* accs) const {
    lift({reinterpret_cast<const char*>(&padding), count, 0}, accs);
  }
};

// The greatest power of two below `count`: where a tree over `count` leaves splits.
inline int64_t left_subtree(int64_t count) {
  return int64_t(1) << (63 - __builtin_clzll(count - 1));
}

// All null if there is no such reducer.
Loops find_loops(const Recipe& recipe);

}  // namespace redux::cpu
