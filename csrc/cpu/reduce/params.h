// The parameters of the CPU's reductions. torch_reduce_ops/_operators/reduce/cpu.py packs them.
#pragma once

#include "common/recipe.h"
#include "common/reduce_geometry.h"
#include "common/view.h"

namespace redux::cpu {

// For the launcher `reduce`, whose layout Python has simplified.
struct ReduceParams {
  Recipe recipe;
  Geometry geometry;
};

// For `reduce_view` and `measure_view`, which simplify the layout themselves.
struct ViewParams {
  View view;
  Recipe recipe;
};

// For `fold`, which reads a contiguous array of accumulators with the shape (rows, chunks).
// `length` is the number of elements in each of the rows that the chunks came from.
struct FoldParams {
  Recipe recipe;
  int64_t rows, chunks, length;
};

}  // namespace redux::cpu
