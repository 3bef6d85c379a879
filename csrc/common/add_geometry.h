// The layout of an elementwise `add`, as the CPU's and the GPU's kernels both take it.
#pragma once

#include <cstdint>

namespace redux {

constexpr int kAddRank = 4;

// The dims run from the fastest to the slowest, and unused ones have size 1. Strides count
// elements, and are 0 where an input is broadcast.
struct AddGeometry {
  int64_t sizes[kAddRank];
  int64_t left_strides[kAddRank];
  int64_t right_strides[kAddRank];
  int64_t out_strides[kAddRank];
};

}  // namespace redux
