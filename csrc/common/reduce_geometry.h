// The layout of a reduction whose dims have been merged, as the CPU's and the GPU's kernels take
// it.
#pragma once

#include <cstdint>

namespace redux {

// A row is the `length` elements that are reduced to one result. There are two kept (not reduced)
// dims, and each pair of indices (outer, inner) identifies one row. Strides count elements.
//
// A row consists of `length / run_length` runs, which start `run_stride` apart. Usually it is one
// run. If there are several, each is contiguous: `reduce_stride` is 1. For example, contiguous
// images (N, C, H, W) that are reduced over dims (0, 2, 3) have C rows of N runs, with a
// `run_length` of H * W and a `run_stride` of C * H * W.
struct Geometry {
  int64_t outer, inner, length;
  int64_t outer_stride, inner_stride, reduce_stride;
  int64_t out_outer_stride, out_inner_stride;
  int64_t run_length, run_stride;
};

}  // namespace redux
