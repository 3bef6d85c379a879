#pragma once

#include <cstdint>

namespace redux {

// One result for each (outer, inner). Strides count elements. A row is `length / run_length`
// contiguous runs, `run_stride` apart; there is more than one only where `reduce_stride` is 1.
struct Geometry {
  int64_t outer, inner, length;
  int64_t outer_stride, inner_stride, reduce_stride;
  int64_t out_outer_stride, out_inner_stride;
  int64_t run_length, run_stride;
};

}  // namespace redux
