// The layout of a reduction whose dims have been merged, as the CPU's and the GPU's kernels take
// it.
#pragma once

#include <cstdint>

namespace redux {

// There are two kept dims, and each pair (outer, inner) has one row of `length` elements and one
// result. Strides count elements.
//
// A row consists of `length / run_length` runs, which start `run_stride` apart. Usually it is one
// run. If there are several, each is contiguous: `reduce_stride` is 1.
struct Geometry {
  int64_t outer, inner, length;
  int64_t outer_stride, inner_stride, reduce_stride;
  int64_t out_outer_stride, out_inner_stride;
  int64_t run_length, run_stride;
};

}  // namespace redux
