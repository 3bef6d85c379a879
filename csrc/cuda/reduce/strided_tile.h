// How the strided kernel shares a view among blocks and threads. All counts are below 2^31.
#pragma once

#include "common/basics.h"

namespace redux::cuda {

// A thread reduces so many neighbouring elements of a row: a subtree of the fixed order.
constexpr int kSubtreeLength = 32;
constexpr int kMaxWraps = 3;  // One fewer than the kept dims, or than the reduced ones.

// `n / value` is `(umulhi(n, magic) + n) >> shift`.
struct Divisor32 {
  uint32_t value, magic, shift;
};

// From an index over several dims to an offset: `index * stride`, plus a jump for each time that
// the faster dims have wrapped around. It is computed modulo 2^32.
struct Offsets {
  uint32_t count, stride;  // Of the indices, and of the fastest dim.
  struct {
    Divisor32 period;
    uint32_t jump;
    uint32_t multiples;  // A bit for each multiple of the period. None if there is no such dim.
  } wraps[kMaxWraps];
};

// A line is one split of one row. A block takes the nth line that starts in each of several bands.
// A band is a whole row, unless the view is transposed: then it is a part of one, such that
// neighbouring bands lie side by side in memory.
struct StridedTile {
  Offsets in_row, of_row, of_result;
  uint32_t split_length;
  uint32_t bands, band_length, bands_per_block;
  Divisor32 bands_per_row;
  uint32_t bands_first;  // Whether neighbouring blocks take other bands, rather than other lines.
  Divisor32 fastest;     // How many of those they take before the other changes.
  uint32_t subtrees;     // In a line.
  Divisor32 across;      // Lanes count up to this in the direction that memory runs.

  // For a transposed view. Elements `width` apart in a row are neighbours in memory. A line is cut
  // into periods, which are a power of two long.
  Divisor32 width, periods_per_line;
  uint32_t period_length;
};

}  // namespace redux::cuda
