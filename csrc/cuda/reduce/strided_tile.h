// The parameters of the strided kernel (strided.cuh): how it finds a view's elements, and how it
// shares them among blocks and threads. strided_plan.h fills them. All counts are below 2^31.
#pragma once

#include "common/basics.h"

namespace redux::cuda {

// Each thread reduces this many neighbouring elements of a row, which are a subtree of the fixed
// order.
constexpr int kSubtreeLength = 32;
constexpr int kMaxWraps = 3;  // So a view may have four kept dims and four reduced ones.

// Divides by `value`, as `(umulhi(n, magic) + n) >> shift`.
struct Divisor32 {
  uint32_t value, magic, shift;
};

// Turns a flat index over several dims into an offset in memory. The offset is `index * stride`,
// plus a jump for each time that the faster dims have wrapped around to zero. It is computed modulo
// 2^32.
struct Indexer {
  uint32_t count, stride;  // The number of indices, and the fastest dim's stride.
  struct {
    Divisor32 period;  // The number of indices from one wrap to the next.
    uint32_t jump;
    uint32_t multiples;  // A bit for each multiple of the period. None if there is no such dim.
  } wraps[kMaxWraps];
};

// A line is one split of one row. A band is a range of a row in which lines start, and a block
// takes the nth line of each of several neighbouring bands. A band is a whole row, unless the view
// is transposed: then it is a part of one, chosen so that neighbouring bands lie side by side in
// memory.
struct StridedTile {
  Indexer within_row, row_starts, results;  // For a row's elements, the rows, and their results.
  uint32_t split_length;
  uint32_t bands, band_length, bands_per_block;
  Divisor32 bands_per_row;
  uint32_t bands_first;  // Whether neighbouring blocks take other bands, rather than other lines.
  Divisor32 fast_count;  // How many of those they take before the other changes.
  uint32_t subtrees;     // The subtrees in a line.
  Divisor32 across;      // The slots that lie side by side in the direction that memory runs.

  // These are for a transposed view, in which elements that are `width` apart in a row are
  // neighbours in memory. A line is cut into periods, whose length is a power of two.
  Divisor32 width, periods_per_line;
  uint32_t period_length;
};

}  // namespace redux::cuda
