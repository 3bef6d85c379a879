// Reduces an array in the package's fixed order (docs/order.md), using the array itself as
// temporary memory. That order cuts the values into chunks of kChunk = 8192, combines each chunk as
// a binary tree, neighbours first, and then combines the chunks' totals from left to right.
#pragma once

#include "common/combiners.h"

namespace redux::cpu {

// Returns the total of `count` terms that lie `stride` apart, and overwrites the terms. For
// example, the sum of five terms is 0 + (((a + b) + (c + d)) + e).
template <class Combiner, class Acc>
REDUX_INLINE Acc reduce_in_place(Acc* terms, int64_t count, int64_t stride = 1) {
  Acc total = Combiner::identity();
  for (; count > 0; count -= kChunk, terms += kChunk * stride) {
    for (int64_t nodes = smaller(kChunk, count); nodes > 1; nodes = (nodes + 1) / 2) {
      for (int64_t i = 0; i < nodes / 2; ++i) {
        terms[i * stride] = Combiner::combine(terms[2 * i * stride], terms[(2 * i + 1) * stride]);
      }
      if (nodes % 2) terms[nodes / 2 * stride] = terms[(nodes - 1) * stride];
    }
    total = Combiner::combine(total, terms[0]);
  }
  return total;
}

}  // namespace redux::cpu
