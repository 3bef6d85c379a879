#pragma once

#include "common/recipe.h"
#include "common/reduce_geometry.h"

namespace redux::cpu {

struct ReduceParams {
  Recipe recipe;
  Geometry geometry;
};

// Over [chunks][rows] of float32 or float64.
struct FoldParams {
  Scalar element;
  Combine combine;
  int64_t chunks, rows;
};

}  // namespace redux::cpu
