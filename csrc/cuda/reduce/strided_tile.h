// The parameters of the strided kernel (strided.cuh): how it finds a view's elements, and how it
// shares them among blocks and threads. strided_plan.h fills them. All counts are below 2^31.
#pragma once

#include "common/basics.h"

namespace redux::cuda {

// Each thread reduces this many neighbouring elements of a row. They are called a subtree, since
// they are one branch of the binary tree in which every row is summed (docs/order.md).
constexpr int kSubtreeLength = 32;
constexpr int kMaxWraps = 3;  // So a view may have four kept dims and four reduced ones.

// Divides any n below 2^31 by `value`, as `(umulhi(n, magic) + n) >> shift`.
struct Divisor32 {
  uint32_t value, magic, shift;
};

// Turns a flat index over several dims into an offset in memory. The offset is `index * stride`,
// plus a jump for each time that the faster dims have wrapped around to zero. It is computed modulo
// 2^32. For example, dims with sizes (3, 2) and strides (1, 10), fastest first, have a stride of 1,
// and a jump of 7 with a period of 3. Index 4 is at offset 4 + 7.
struct Indexer {
  uint32_t count, stride;  // The number of indices, and the fastest dim's stride.
  struct {
    Divisor32 period;  // The number of indices from one wrap to the next.
    uint32_t jump;
    uint32_t multiples;  // Bits 0, period, 2 * period, ... are set. It is 0 for an unused dim.
  } wraps[kMaxWraps];
};

// A row is the elements that are reduced to one result, and a long row is cut into splits. A line
// is one split of one row. A band is a range of a row, and owns the lines that start in it. A block
// takes the nth line of each of several neighbouring bands.
//
// A band is a whole row, unless the view is transposed. Then it is a part of a row, chosen so that
// neighbouring bands lie side by side in memory. With whole rows and two bands per block:
//
//                   split 0   split 1
//   rows 0 and 1    block A   block B
//   rows 2 and 3    block C   block D
struct StridedTile {
  Indexer within_row, row_starts, results;  // For a row's elements, the rows, and their results.
  uint32_t split_length;
  uint32_t bands, band_length, bands_per_block;
  Divisor32 bands_per_row;
  uint32_t bands_first;  // A flag: the blocks above run as A, C, B, D if set, or else A, B, C, D.
  Divisor32 fast_count;  // The number of blocks along the axis that this order walks first.
  uint32_t subtrees;     // The subtrees in a line.
  Divisor32 across;      // How many of a block's subtrees lie side by side in memory.

  // These are for a transposed view, in which elements that are `width` apart in a row are
  // neighbours in memory. A line is cut into periods, whose length is a power of two. For example,
  // the sum of the transpose of a contiguous (100, 500) matrix has a width of 100, and periods of
  // 128.
  Divisor32 width, periods_per_line;
  uint32_t period_length;
};

}  // namespace redux::cuda
