// The parameters of the CPU's reductions. torch_reduce_ops/_operators/reduce/cpu.py packs them. In
// each struct, the recipe says which reduction to compute, and in which dtypes.
#pragma once

#include "common/recipe.h"
#include "common/reduce_geometry.h"
#include "common/view.h"

namespace redux::cpu {

// The parameters of `reduce`. Python has already merged the tensor's dims into a Geometry.
struct ReduceParams {
  Recipe recipe;
  Geometry geometry;
};

// The parameters of `reduce_view` and `measure_view`, which take the tensor's own sizes and
// strides, and merge its dims themselves.
struct ViewParams {
  View view;
  Recipe recipe;
};

// The parameters of `fold`, which combines the totals of each row's chunks (its parts of 8192
// elements). It reads a contiguous array of accumulators with the shape (rows, chunks). `length` is
// the number of elements in an original row, by which a mean is divided.
struct FoldParams {
  Recipe recipe;
  int64_t rows, chunks, length;
};

}  // namespace redux::cpu
