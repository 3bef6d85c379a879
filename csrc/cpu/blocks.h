// Loops over blocks of a fixed size, which the compiler turns into whole vectors with no scalar
// tail.
#pragma once

#include <algorithm>

#include "common/basics.h"

namespace redux::cpu {

constexpr int kBlock = 32;  // In elements. It fills the widest vector with 16-bit floats.

// Returns `count`, rounded up to a multiple of kBlock, which must be a power of two.
REDUX_INLINE int64_t padded(int64_t count) { return (count + kBlock - 1) & -kBlock; }

// Calls `visit(i)` for each i in [0, kCount). No call may depend on another. Unrolling is turned
// off, since a loop that is unrolled before it is vectorized often stays scalar.
template <int kCount = kBlock, class Visit>
REDUX_INLINE void for_each_in_block(Visit visit) {
#pragma GCC ivdep
#pragma GCC unroll 1
  for (int i = 0; i < kCount; ++i) visit(i);
}

// Calls `visit(start)` for blocks of kBlock elements that cover [begin, end). If the last block
// would pass `end`, it is moved back, so that [0, 70) gives the starts 0, 32 and 38. Some elements
// are then visited twice, possibly including some before `begin`. No block starts below 0, so the
// memory must hold at least kBlock elements.
template <class Visit>
REDUX_INLINE void for_each_block(int64_t begin, int64_t end, Visit visit) {
  const int64_t last = std::max<int64_t>(end - kBlock, 0);
  for (int64_t start = begin; start < end; start += kBlock) visit(std::min(start, last));
}

}  // namespace redux::cpu
