#pragma once

#include <cstdint>

namespace redux {

constexpr int kAddRank = 4;

// Dims run from the fastest to the slowest; unused ones have size 1.
struct AddGeometry {
  int64_t sizes[kAddRank];
  int64_t left_strides[kAddRank];
  int64_t right_strides[kAddRank];
  int64_t out_strides[kAddRank];
};

}  // namespace redux
