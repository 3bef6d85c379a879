#pragma once

#include "common/recipe.h"
#include "common/reduce_geometry.h"
#include "common/view.h"

namespace redux::cpu {

struct ReduceParams {
  Recipe recipe;
  Geometry geometry;
};

struct ViewParams {
  View view;
  Recipe recipe;
};

// Over [rows][chunks] of accumulators. `length` is that of the rows that the chunks came from.
struct FoldParams {
  Recipe recipe;
  int64_t rows, chunks, length;
};

}  // namespace redux::cpu
