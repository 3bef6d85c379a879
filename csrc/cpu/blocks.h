// Loops over blocks of a fixed size, which the compiler turns into whole vectors with no scalar
// tail.
#pragma once

#include <algorithm>

#include "common/basics.h"

namespace redux::cpu {

constexpr int kBlock = 32;  // In elements. It fills the widest vector with 16-bit floats.

// Returns `count`, rounded up to whole blocks.
REDUX_INLINE int64_t padded(int64_t count) { return (count + kBlock - 1) & -kBlock; }

// Calls `visit(i)` for each element of a block. The calls must be independent. Unrolling is turned
// off, since a loop that is unrolled before it is vectorized often stays scalar.
template <int kCount = kBlock, class Visit>
REDUX_INLINE void for_each_in_block(Visit visit) {
#pragma GCC ivdep
#pragma GCC unroll 1
  for (int i = 0; i < kCount; ++i) visit(i);
}

// Calls `visit(start)` for blocks that cover [begin, end). A last, partial block is moved back to
// overlap the one before, but not below 0.
template <class Visit>
REDUX_INLINE void for_each_block(int64_t begin, int64_t end, Visit visit) {
  const int64_t last = std::max<int64_t>(end - kBlock, 0);
  for (int64_t start = begin; start < end; start += kBlock) visit(std::min(start, last));
}

}  // namespace redux::cpu
